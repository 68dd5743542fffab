"""The one loop over a run's replicas, ranks and steps."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tapreport.analyze.result.charts import Strip
from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.records import ErrorRecord
from tapreport.tap.format.step_range import StepRange

from .gaps import GapFinder, file_notes, missing_rank, recorder_error
from .runs import Run, Tap
from .stream import BetweenSteps, RankStream, StepGroup, merge_ranks


class RunReader:
    """Yields one replica's steps after another's, and adds to `store` a note for whatever is missing from `steps`."""

    def __init__(
        self,
        tap: Tap,
        run: Run,
        store: ResultStore,
        steps: Mapping[int, StepRange],
        *,
        warm_up: bool = False,
        from_start: bool = False,
        on_between_steps: Callable[[int, BetweenSteps], None] | None = None,
        draws: bool = False,
    ) -> None:
        """`steps` are by rank. It also yields the one before them to `warm_up`, or all before them `from_start`.

        `on_between_steps` is given the rank. `draws` is for a page: the reader then fills in `strip`,
        and reads every hash.
        """
        self._run, self._store, self._steps, self._on_between_steps = run, store, steps, on_between_steps
        self.other_runs = [other for other in tap.runs if other is not run]
        expected = [rank for ranks in run.replicas for rank in ranks]
        self.strip = Strip(expected) if draws else None
        self.streams: dict[int, RankStream[Any]] = {
            rank: RankStream(
                segments,
                _to_read(steps[rank], warm_up, from_start),
                partial(self._on_error, rank),
                partial(self._pass_on, rank) if on_between_steps else None,
                skim=not (draws and run.foreign),
            )
            for rank, segments in sorted(run.segments.items())
        }
        for note in file_notes(tap, run):
            store.add_finding(note)
        for rank in (rank for rank in expected if rank not in run.segments):
            store.add_finding(missing_rank(rank, self.other_runs))

    def __iter__(self) -> Iterator[StepGroup[Any]]:
        for ranks in self._run.replicas:
            present = {rank: self.streams[rank] for rank in ranks if rank in self.streams}
            if not present:
                continue
            steps = self._steps[min(present)]
            gaps = GapFinder(self._store, {rank: self._run.left_out(rank) for rank in present}, steps)
            for group in merge_ranks(present):
                if group.step in steps:
                    gaps.on_step(group)
                    if self.strip:
                        self.strip.add(group.step, group.records | group.digests)
                if group.records:  # digests alone say nothing
                    yield group
            gaps.finish(present)

    @property
    def goes_on(self) -> bool:
        """Whether the run has steps after `steps`. It is known once they have been read."""
        return any(stream.goes_on for stream in self.streams.values())

    def _on_error(self, rank: int, record: ErrorRecord) -> None:
        if self._steps[rank].overlaps(record.step, record.last_step):
            self._store.add_finding(recorder_error(rank, record))

    def _pass_on(self, rank: int, step: int, record: BetweenSteps) -> None:
        if self._on_between_steps and max(step, 1) in self._steps[rank]:
            self._on_between_steps(rank, record)


def _to_read(steps: StepRange, warm_up: bool, from_start: bool) -> StepRange:
    return replace(steps, first=None if from_start else steps.first and steps.first - warm_up)
