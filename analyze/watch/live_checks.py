"""Runs checks on steps that have no end. They start afresh from time to time, which bounds all that they keep."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.checks.ranks import RankCheck
from tapreport.analyze.checks.runner import CheckRunner
from tapreport.analyze.checks.twins import TwinCheck
from tapreport.analyze.reader.runs import Run
from tapreport.analyze.reader.stream import BetweenSteps, RankStream, StepGroup
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.records import Step
from tapreport.tap.format.weights import WeightsRecord

_MOST_STORED_BYTES = 256 << 20
_MOST_STEPS = 1 << 18
# These gather rows until a request ends, which a tap says only in the step after. So they are asked when none comes.
_WHEN_IDLE = (TwinCheck, RankCheck)
_IDLE_SECONDS = 0.5
_REST = 10  # a check is asked again only after so many times as long as it took to answer


class LiveChecks:
    def __init__(
        self,
        run: Run,
        streams: dict[int, RankStream[Step]],
        checks: Sequence[type[Check[Step]]],
        report: Callable[[Finding], None],
    ) -> None:
        self._run, self._streams, self._checks, self._report = run, streams, checks, report
        self._weights: dict[int, WeightsRecord] = {}
        self._last: StepGroup[Step] | None = None
        self._fed = 0.0  # when they last got a record
        self._start()

    def _start(self) -> None:
        self._store, self._steps, self._taken = ResultStore(self._run.replicas, self._run.started), 0, 0
        self._runner = CheckRunner(Context(self._run, self._streams, self._store, is_live=True), self._checks)
        self._unasked: set[Check[Any]] = set()  # those that got a record since they were last asked
        self._rests_until = dict.fromkeys(self._runner.checks, 0.0)
        for rank, record in self._weights.items():
            self._runner.on_between_steps(rank, record)
        if self._last:
            self.warm_up(self._last)

    def _start_afresh(self) -> None:
        self.ask(is_last=True)
        self._store.db.close()
        self._start()

    def update(self, run: Run) -> None:
        """The checks are set up for the ranks that have a file."""
        has_new_ranks, self._run = not run.segments.keys() <= self._run.segments.keys(), _with_ranks(run, self._run)
        if has_new_ranks:
            self._start_afresh()

    def warm_up(self, group: StepGroup[Step]) -> None:
        self._store.clock.add(next(iter(group.records)), group.step, group.first_rank.time)
        self._runner.warm_up(group)
        self._last = group

    def on_step(self, group: StepGroup[Step]) -> None:
        if self._steps >= _MOST_STEPS or (self._steps % 16 == 15 and self._store.size > _MOST_STORED_BYTES):
            self._start_afresh()
        if self._try(group):  # a step that they hold has left the disk or is damaged, and new checks hold none
            self._start_afresh()
            if error := self._try(group):
                where: dict[str, Any] = {"step": group.step, "missing_evidence": True}
                self.add(Finding("skipped_lines", "note", "a step could not be checked", f"{error}.", **where))
        self._last, self._steps = group, self._steps + 1
        self._was_fed()

    def _try(self, group: StepGroup[Step]) -> InputError | None:
        """One check's failure does not keep the step from the others."""
        self._store.clock.add(next(iter(group.records)), group.step, group.first_rank.time)
        failure = None
        for check in self._runner.checks:
            try:
                check.on_step(group)
            except InputError as error:
                failure = error
        return failure

    def on_between_steps(self, rank: int, record: BetweenSteps) -> None:
        if isinstance(record, WeightsRecord):
            if record == self._weights.get(rank):  # a thinned segment repeats it
                return
            self._weights[rank] = record
        self._runner.on_between_steps(rank, record)
        self._was_fed()

    def _was_fed(self) -> None:
        self._fed = time.monotonic()
        self._unasked.update(self._runner.checks)

    def add(self, finding: Finding) -> None:
        self._store.add_finding(finding)

    def ask(self, is_last: bool = False) -> None:
        """Reports what the checks have found so far."""
        is_idle = time.monotonic() - self._fed >= _IDLE_SECONDS
        for check in (check for check in self._runner.checks if check in self._unasked):
            start = time.monotonic()
            if is_last or (start >= self._rests_until[check] and (is_idle or not isinstance(check, _WHEN_IDLE))):
                with suppress(InputError):
                    check.finish()
                self._unasked.remove(check)
                self._rests_until[check] = start + _REST * (time.monotonic() - start)
        findings, self._taken = self._store.findings_after(self._taken)
        for finding in findings:
            self._report(finding)


def _with_ranks(run: Run, earlier: Run) -> Run:
    """A rank whose files are gone may still be read."""
    return replace(run, segments=earlier.segments | run.segments)
