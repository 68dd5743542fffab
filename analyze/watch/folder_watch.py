"""Follows every run that writes to a folder, and reports each finding once."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tapreport.analyze.reader.catalog import Catalog
from tapreport.analyze.reader.runs import Run
from tapreport.analyze.result.finding import Finding, Verdict
from tapreport.analyze.result.kinds import section_of

from .run_watch import RunWatch, recent_steps

_SLICE_SECONDS = 0.2  # of checking, before the folder and the other runs get their turn
_RETIRE_SECONDS = 60.0  # without a step, for a run that is not its folder's latest
_MOST_SAID = 1 << 16


@dataclass
class Totals:
    steps: int = 0
    dropped_steps: int = 0


@dataclass(frozen=True)
class _Dormant:
    """A run that is not followed unless its files change."""

    files: object
    firsts: dict[int, int] | None  # where to go on, if it was followed before


class FolderWatch:
    def __init__(
        self, folder: Path, report: Callable[[str | None, Finding], None], begin: Callable[[Run, int], None]
    ) -> None:
        """`report` is given the run's id. `begin` is told of each run that it follows, and from which step."""
        self._catalog, self._report, self._begin = Catalog(folder), report, begin
        self._watches: dict[str, RunWatch] = {}
        self._dormant: dict[str, _Dormant] = {}
        self._scans = 0
        self._retired = Totals()
        self._said: dict[int, None] = {}
        self._has_fault = self._lacks_evidence = False

    @property
    def totals(self) -> Totals:
        followers = [follower for watch in self._watches.values() for follower in watch.followers.values()]
        steps, dropped = sum(each.steps for each in followers), sum(each.dropped_steps for each in followers)
        return Totals(self._retired.steps + steps, self._retired.dropped_steps + dropped)

    @property
    def lag_seconds(self) -> float:
        """The age of the oldest step that has been written and not checked."""
        times = (each.waiting_step_time for watch in self._watches.values() for each in watch.followers.values())
        return max([0.0, *(time.time() - written for written in times if written is not None)])

    @property
    def verdict(self) -> Verdict:
        if self._has_fault:
            return Verdict.FAULT
        is_behind = any(e.waiting_step_time is not None for w in self._watches.values() for e in w.followers.values())
        is_open = (
            self._lacks_evidence or not self.totals.steps or (is_behind and self.lag_seconds > _SLICE_SECONDS * 10)
        )
        return Verdict.INCONCLUSIVE if is_open else Verdict.CLEAN

    def poll(self) -> bool:
        """Checks what has been written since the last call. Returns whether there is more to do at once."""
        self._catalog.refresh()
        if self._catalog.scans != self._scans:
            self._follow_runs(is_start=not self._scans)
            self._scans = self._catalog.scans
        watches = list(self._watches.values())
        return any([watch.advance(_SLICE_SECONDS / len(watches)) for watch in watches])  # noqa: C419 (each gets a turn)

    def close(self) -> None:
        for watch in self._watches.values():
            watch.close()

    def _follow_runs(self, is_start: bool) -> None:
        runs = {run.id: run for run in self._catalog.runs}
        latest = {own[-1].path.parent: run.id for run in runs.values() for own in run.segments.values()}.values()
        self._dormant = {run: dormant for run, dormant in self._dormant.items() if run in runs}
        for run in runs.values():
            if run.id in self._watches:
                self._watches[run.id].update(run)
            elif is_start and run.id not in latest:
                self._dormant[run.id] = _Dormant(_newest_files(run), None)
            elif run.id not in self._dormant:
                self._follow(run, recent_steps(run) if is_start else {})
            elif self._dormant[run.id].files != _newest_files(run):
                self._follow(run, self._dormant.pop(run.id).firsts or recent_steps(run))
        for run_id, watch in list(self._watches.items()):
            if run_id not in latest and time.monotonic() - watch.active > _RETIRE_SECONDS:
                self._retire(run_id, runs.get(run_id))
        for problem in self._catalog.problems:
            note = Finding("unusable_file", "note", "a file cannot be followed", f"{problem}.", missing_evidence=True)
            self._say(None, replace(note, time=time.time()))

    def _follow(self, run: Run, firsts: dict[int, int]) -> None:
        self._begin(run, max(firsts.values(), default=1))
        self._watches[run.id] = RunWatch(self._catalog, run, firsts, partial(self._say, run.id))
        for warning in (warning for header in run.headers.values() for warning in header.warnings):
            self._say(
                run.id, Finding("recorder_warning", "note", "the recorder warned", f"{warning}.", time=run.started)
            )

    def _retire(self, run_id: str, run: Run | None) -> None:
        watch = self._watches.pop(run_id)
        watch.close()
        for follower in watch.followers.values():
            self._retired.steps += follower.steps
            self._retired.dropped_steps += follower.dropped_steps
        if run:
            firsts = {replica: follower.last + 1 for replica, follower in watch.followers.items()}
            self._dormant[run_id] = _Dormant(_newest_files(run), firsts)

    def _say(self, run: str | None, finding: Finding) -> None:
        """A scout and its follower find the same, and a check that is asked again may repeat itself."""
        key = hash((run, finding.kind, finding.severity, _subject(finding)))
        is_new = key not in self._said
        self._said[key] = self._said.pop(key, None)
        if len(self._said) > _MOST_SAID:
            self._said = dict.fromkeys(list(self._said)[_MOST_SAID // 2 :])
        if is_new:
            self._has_fault |= finding.severity == "fault"
            self._lacks_evidence |= finding.missing_evidence
            self._report(run, finding)


def _subject(finding: Finding) -> object:
    if section_of(finding.kind) == "pairs" and finding.other_req:
        return frozenset([finding.req, finding.other_req])
    if finding.req:
        return finding.req, finding.step, finding.pos, finding.title
    if finding.tensor and finding.kind == "weights_nonfinite":
        return finding.tensor
    return finding.rank, finding.step, finding.title, finding.message if finding.step is None else finding.tensor


def _newest_files(run: Run) -> object:
    with suppress(OSError):
        return [(own[-1].path, own[-1].path.stat().st_size) for own in run.segments.values()]
    return None
