"""Finds a probe's requests in the tap that the server is writing."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tapreport.analyze.diff.recording import Recording, Source
from tapreport.analyze.reader.foreign import ForeignFormat
from tapreport.analyze.reader.runs import Run, open_tap
from tapreport.analyze.reader.stream import RankStream
from tapreport.analyze.result.errors import InputError
from tapreport.tap.format.records import Step
from tapreport.tap.format.step_range import StepRange

WAIT_SECONDS = 15.0  # a record is on disk within one, and a network's file system takes longer to show it
_POLL_SECONDS = 0.25
_MOST_RUNS = 4  # several servers may share a folder
_ADVICE = "Start it with VLLM_TAP=1, and give its VLLM_TAP_DIR as this machine sees it"


class Watch:
    """Make it before the requests are sent."""

    def __init__(self, folder: Path, url: str, formats: Sequence[ForeignFormat]) -> None:
        self._untapped = f"the server at {url} is not recording to {folder}"
        try:
            runs = [run for run in open_tap(folder, formats).runs if run.header][::-1][:_MOST_RUNS]
        except InputError as error:
            raise InputError(f"{self._untapped}: {str(error).partition(': was the')[0]}. {_ADVICE}") from None
        if not any(header.checkpoints for run in runs for header in run.headers.values()):
            raise InputError(f"{self._untapped}: `tapreport {folder}` says why")
        self._sources = [
            Source(folder, run.id, StepRange(_next_step(run)), whole=False, formats=formats) for run in runs
        ]

    def wait_for(self, name: str, requests: int, label: str) -> Recording:
        """The rows of the requests whose id contains `name`, once each has its last token on disk."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            late = time.monotonic() > deadline
            for source in self._sources:
                found = Recording(replace(source, req=name), label)
                if len(found.rows) and (late or _settled(found, name, requests)):
                    self._sources = [source]
                    return found
            if late:
                raise InputError(f"{self._untapped}: it answered, and its requests did not appear there. {_ADVICE}")
            time.sleep(_POLL_SECONDS)


def _next_step(run: Run) -> int:
    last = []
    for segments in run.segments.values():
        header = segments[-1].header
        assert header
        steps: RankStream[Step] = RankStream(segments[-1:], StepRange())
        last.append(max((record.step for record, _ in steps), default=header.first_step - 1))
    return min(last) + 1


def _settled(recording: Recording, name: str, requests: int) -> bool:
    """Every rank's file has reached each request's last sampled token."""
    store = recording.store.requests
    own = [admission for admission in map(store.admission, store.ids(name)) if admission]
    for request in own:
        if len(store.output(request.req)) < (request.sampling.get("max_tokens") or 1):
            return False
    lagging = [note.step or 0 for note in recording.store if note.kind in ("ragged_end", "missing_steps")]
    return len(own) >= requests and all(step > recording.rows["step"].max() for step in lagging)
