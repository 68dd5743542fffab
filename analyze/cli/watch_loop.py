"""Joins a watch to the terminal and the metrics, and runs it until it is stopped."""

import os
import signal
import sys
import time
from pathlib import Path

from tapreport.analyze.reader.runs import Run
from tapreport.analyze.render.live import JsonLines, TextLines
from tapreport.analyze.result.finding import Finding, Verdict
from tapreport.analyze.result.phrases import count, printable
from tapreport.analyze.result.redaction import alias, redacted_finding
from tapreport.analyze.watch.folder_watch import FolderWatch
from tapreport.analyze.watch.metrics import Metrics

_POLL_SECONDS = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class WatchLoop:
    def __init__(self, folder: Path, address: tuple[str, int] | None, as_json: bool, redact: bool) -> None:
        self._folder, self._address, self._redact = folder, address, redact
        self._out = JsonLines() if as_json else TextLines()
        self._metrics = Metrics(*address) if address else None
        self._watch = FolderWatch(folder, self._report, self._begin)
        self._is_stopped = False

    def run(self) -> Verdict:
        handlers = {number: signal.signal(number, self._stop) for number in _STOP_SIGNALS}
        stdout = os.fstat(1)
        try:
            self._greet()
            # When the reader of a pipe leaves, the output is sent nowhere, and only metrics are a reason to go on.
            while not self._is_stopped and (self._metrics or os.path.samestat(stdout, os.fstat(1))):
                if not self._poll():
                    time.sleep(_POLL_SECONDS)
            self._poll()
            self._watch.close()
            self._out.flush(is_last=True)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if self._metrics:
                self._metrics.close()
        verdict = self._watch.verdict
        _log(f"{verdict.name.lower()} after {count(self._watch.totals.steps, 'step')}")
        return verdict

    def _stop(self, number: int, frame: object) -> None:
        self._is_stopped = True

    def _poll(self) -> bool:
        has_more = self._watch.poll()
        if self._metrics:
            self._metrics.update(self._watch)
        self._out.flush()
        return has_more

    def _greet(self) -> None:
        said = "watching the folder" if self._redact else f"watching {self._folder}"
        said += "" if self._folder.exists() else ", which does not exist yet"
        if self._metrics and self._address:
            host, port = self._address[0], self._metrics.port
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"
            said += f"; metrics are on port {port}" if self._redact else f"; metrics are at {url}"
        _log(said)

    def _begin(self, run: Run, first: int) -> None:
        name = alias(run.id, "run") if self._redact else f"run {run.id} ({run.summary})"
        _log(f"following {name} from step {first}" + "; a report checks the steps before" * (first > 1))

    def _report(self, run: str | None, finding: Finding) -> None:
        if self._metrics:
            self._metrics.count(finding)
        if self._redact:
            run, finding = run and alias(run, "run"), redacted_finding(finding)
        self._out.write(run, finding)


def _log(message: str) -> None:
    print(f"tapreport: {printable(message)}", file=sys.stderr, flush=True)
