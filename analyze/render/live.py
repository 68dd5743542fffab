"""Findings one at a time, as `watch` finds them."""

import sys
import time
from collections import Counter

import orjson

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, shortened

from .terminal import Terminal

_MOST_OF_A_KIND = 5  # in each period
_PERIOD_SECONDS = 10.0
_LONGEST_MESSAGE = 900


class JsonLines:
    def write(self, run: str | None, finding: Finding) -> None:
        sys.stdout.buffer.write(orjson.dumps(vars(finding) | {"run": run}, option=orjson.OPT_APPEND_NEWLINE))

    def flush(self, is_last: bool = False) -> None:
        sys.stdout.buffer.flush()


class TextLines:
    """A wide fault has thousands of findings a second, so most are only counted. A harmless note shows once."""

    def __init__(self) -> None:
        self._out, self._since = Terminal(), time.monotonic()
        self._times: Counter[str] = Counter()
        self._noted: set[str] = set()

    def write(self, run: str | None, finding: Finding) -> None:
        if finding.decides:
            self._times[finding.kind] += 1
        if self._times[finding.kind] > _MOST_OF_A_KIND or (not finding.decides and finding.kind in self._noted):
            return
        self._noted.update([finding.kind] * (not finding.decides))
        severity = ("FAULT", "bold red") if finding.severity == "fault" else ("note ", "yellow")
        place = " · ".join(filter(None, [finding.place_and_time, run and f"run {run}"]))
        self._out.line(severity, f"  {finding.kind}: ", (finding.title, "bold"), "    ", (place, "dim"))
        self._out.line("  ", shortened(finding.message, _LONGEST_MESSAGE))
        if finding.next:
            self._out.line("  next: ", (finding.next, "cyan"))

    def flush(self, is_last: bool = False) -> None:
        if is_last or time.monotonic() - self._since >= _PERIOD_SECONDS:
            for kind, times in self._times.items():
                if times > _MOST_OF_A_KIND:
                    self._out.line(f"{count(times - _MOST_OF_A_KIND, f'more {kind} finding')}: --json lists them all")
            self._times, self._since = Counter(), time.monotonic()
        sys.stdout.flush()
