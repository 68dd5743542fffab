"""Follows one replica: puts its ranks' steps side by side as they arrive, and accounts for those that do not."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from tapreport.analyze import checks
from tapreport.analyze.reader.catalog import Catalog
from tapreport.analyze.reader.gaps import missing_rank, missing_steps, recorder_error
from tapreport.analyze.reader.runs import Run
from tapreport.analyze.reader.stream import BetweenSteps, RankStream, group_of
from tapreport.analyze.reader.tail import Head, RankTail
from tapreport.analyze.result.finding import Finding
from tapreport.tap.format.records import LOST_STEP, ErrorRecord, Step

from .live_checks import LiveChecks

_RAGGED_STEPS = 3  # by which the ranks of a server that was killed can differ
_SWITCH_SECONDS = 2.0  # for a rank that is off to follow the others, when `tapreport set` has reached them first


class ReplicaFollower:
    def __init__(
        self,
        catalog: Catalog,
        run: Run,
        ranks: list[int],
        first: int,
        patience: float,
        report: Callable[[Finding], None],
    ) -> None:
        """It judges from step `first`, and waits `patience` seconds for a rank before it goes on without it."""
        self._catalog, self.ranks, self._patience = catalog, ranks, patience
        self._tails: dict[int, RankTail] = {}
        self.streams: dict[int, RankStream[Step]] = {}
        self._checks = LiveChecks(run, self.streams, checks.CHECKS, report)
        self.also: Sequence[LiveChecks] = ()  # checks across replicas
        self._heads: dict[int, Head] = {}
        self._first, self.last = first, max(first - 2, 0)  # the step before the first warms up the checks
        self._last_by_rank = dict.fromkeys(ranks, first - 1)
        self._given_up: set[int] = set()
        self._waits_since: float | None = None
        self._in_gaps, self._lost = 0, Counter[int]()
        self.steps = 0
        self.update(run)

    @property
    def dropped_steps(self) -> int:
        """A step that the recorder lost shows as its error, and as a gap once another step follows."""
        return max(self._in_gaps, *self._lost.values(), 0)

    @property
    def waiting_step_time(self) -> float | None:
        """Of the oldest step that has been written and not checked."""
        return min((record.time for record, _ in self._heads.values()), default=None)

    def update(self, run: Run) -> None:
        self._checks.update(run)
        for rank in self.ranks:
            if rank in run.segments and rank not in self._tails:
                handlers = (partial(each, rank) for each in (self._on_error, self._on_between_steps, self._on_damage))
                self.streams[rank] = self._tails[rank] = RankTail(self._catalog, self.last + 1, *handlers)
            if rank in self._tails:
                self._tails[rank].available = run.segments.get(rank, [])

    def advance(self, deadline: float) -> bool:
        """Checks the steps that are there. Returns whether it stopped only for lack of time."""
        while (is_ready := self._is_ready()) and time.monotonic() < deadline:
            self._take_step()
        self._checks.ask()
        return is_ready

    def close(self) -> None:
        self._checks.ask(is_last=True)
        for tail in self._tails.values():
            tail.close()

    def _is_ready(self) -> bool:
        for rank, tail in self._tails.items():
            while rank not in self._heads and (head := tail.next_step()):
                if head[0].step > self.last:
                    self._heads[rank] = head
                    self._given_up.discard(rank)
                elif tail.resumed_at > self._last_by_rank[rank]:  # it came late, but is not missing
                    tail.resumed_at = head[0].step + 1
        off = {rank for rank, tail in self._tails.items() if tail.is_off}
        if len(off) == len(self.ranks) and not self._heads:  # they will resume together
            self._given_up.clear()
        if self._heads and (late := set(self.ranks) - self._heads.keys() - self._given_up):
            self._waits_since = self._waits_since or time.monotonic()
            patience = min(self._patience, _SWITCH_SECONDS) if late <= off else self._patience
            if time.monotonic() - self._waits_since < patience:
                return False
            self._given_up |= late
        self._waits_since = None
        return bool(self._heads)

    def _take_step(self) -> None:
        step = min(record.step for record, _ in self._heads.values())
        group = group_of({r: self._heads.pop(r) for r in sorted(self._heads) if self._heads[r][0].step == step})
        if step >= self._first:
            self._account_for(step, {*group.records, *group.digests})
            self.steps += bool(group.records)
        self.last = step
        for each in (self._checks, *self.also) if group.records else ():
            (each.on_step if step >= self._first else each.warm_up)(group)

    def _account_for(self, step: int, present: set[int]) -> None:
        gaps: dict[int, list[int]] = {}
        for rank in self.ranks:
            tail, first = self._tails.get(rank), self._last_by_rank[rank] + 1
            if rank in present:
                self._last_by_rank[rank] = step
                if (first := max(first, self._tails[rank].resumed_at)) < step:
                    gaps.setdefault(first, []).append(rank)
            elif rank in self._given_up and step == first + _RAGGED_STEPS and not (tail and tail.is_off):
                self._checks.add(missing_steps([rank], first, step, False) if tail else missing_rank(rank))
        for first, ranks in gaps.items():
            self._checks.add(missing_steps(ranks, first, step - 1, len(ranks) == len(self.ranks)))
        self._in_gaps += step - min(gaps, default=step)

    def _on_error(self, rank: int, record: ErrorRecord) -> None:
        if record.last_step >= self._first - (self._first == 1):
            self._lost[rank] += max(record.count, 0) * (record.lost == LOST_STEP)
            self._checks.add(recorder_error(rank, record))

    def _on_between_steps(self, rank: int, step: int, record: BetweenSteps) -> None:
        for each in (self._checks, *self.also):
            each.on_between_steps(rank, record)

    def _on_damage(self, rank: int, what: str) -> None:
        self._checks.add(
            Finding("skipped_lines", "note", "lines were skipped", f"{what}.", rank=rank, missing_evidence=True)
        )
