"""One replica's steps, read with as few ranks as hold its tokens. It is for searches, and accounts for nothing."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.records import EVIDENCE
from tapreport.tap.format.step_range import StepRange

from .run_reader import RunReader
from .runs import Run, Tap
from .stream import BetweenSteps, StepGroup


class Replica:
    def __init__(self, run: Run, ranks: list[int]) -> None:
        """`ranks` all have a file."""
        headers = run.headers
        stages = {headers[rank].coords.pp if rank in headers else 0: rank for rank in reversed(ranks)}
        self.ranks, self.stages, read = ranks, len(stages), sorted(stages.values())
        self._run = replace(run, segments={rank: run.segments[rank] for rank in read}, replicas=[read])
        firsts = sorted(
            {each.header.first_step for each in run.segments[read[0]] if each.header and each.holds != EVIDENCE}
        )
        self.starts: list[int | None] = [None, *firsts[1:]]  # the steps at which reading can start at no cost

    @classmethod
    def all_of(cls, run: Run) -> list["Replica"]:
        present = ([rank for rank in ranks if rank in run.segments] for ranks in run.replicas)
        return [cls(run, ranks) for ranks in present if ranks]

    def groups(
        self, first: int | None, on_between_steps: Callable[[int, BetweenSteps], None] | None = None
    ) -> Iterator[StepGroup[Any]]:
        tap, steps = Tap([self._run], {}, []), dict.fromkeys(self._run.segments, StepRange(first))
        return iter(RunReader(tap, self._run, ResultStore(), steps, on_between_steps=on_between_steps))

    def times(self, first: int | None) -> Iterator[tuple[int, float]]:
        """Each step from `first` on, and its time."""
        return ((group.step, group.first_rank.time) for group in self.groups(first))
