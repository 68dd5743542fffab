"""Keeps the differing rows of each pair of requests, and judges them when they jump, pile up or end."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tapreport.analyze.checks.base import Context
from tapreport.analyze.checks.row_window import Judgement, RowWindow, WindowJudge, WindowRow
from tapreport.analyze.reader.aligned_step import AlignedStep
from tapreport.analyze.result.errors import VanishedError
from tapreport.analyze.result.finding import Finding
from tapreport.tap.format import roles
from tapreport.tap.format.records import Step
from tapreport.tap.noise.distance import Distances
from tapreport.tap.noise.precision import Precision

from .blame import blame
from .index import PrefixIndex
from .pair import PairPlace, Twin, TwinPair
from .wording import rounding_note, split_finding

Window = RowWindow[PairPlace]


class SplitFinder:
    def __init__(self, context: Context[Step], index: PrefixIndex, report: Callable[[Finding, int], None]) -> None:
        self._context, self._index, self._report = context, index, report
        self._judge = WindowJudge(context.order, context.heat)
        has_indexer = any(each.block == roles.INDEXER for each in context.order.checkpoints)
        self._precision = replace(Precision.of(next(iter(context.run.headers.values()))), has_indexer=has_indexer)
        # By the second twin's request, then the first's. The rows of twins that have split are only for the heat map.
        self._windows: dict[str, dict[str, Window]] = defaultdict(dict)
        self._only_drawn: dict[str, dict[str, Window]] = defaultdict(dict)
        self._recent: deque[AlignedStep] = deque(maxlen=5)
        self.broken: set[str] = set()  # live requests that have split from a twin. What follows is a consequence.

    def begin_step(self, batch: AlignedStep) -> None:
        for req in batch.first_rank.finished:
            self._close(req)
            self.broken.discard(req)
        self._recent.append(batch)

    def add(self, batch: AlignedStep, pairs: list[TwinPair]) -> None:
        """The step's pairs that differ."""
        heat = self._context.heat
        pairs = [pair for pair in pairs if not self._is_broken(pair) or (heat and heat.samples(pair.second.pos))]
        if not pairs:
            return
        distances, due = self._measure(batch, pairs), {}
        jumps = self._judge.has_a_jump(distances, self._precision)
        for at in sorted(range(len(pairs)), key=lambda at: pairs[at].second.pos):
            pair, twin = pairs[at], pairs[at].second
            windows = self._only_drawn if self._is_broken(pair) else self._windows
            window = windows[twin.req].setdefault(pair.first.req, RowWindow())
            facts = twin.pos, int(batch.first_rank.tokens[twin.token]), twin.phase == "decode", pair.lockstep
            window.rows.append(WindowRow(distances[at : at + 1], *facts, pair.place, pair.moved()))
            if windows is self._only_drawn:
                if window.is_full:
                    self._judged(window, is_last=False)
            elif jumps[at] or window.is_full:
                due[twin.req, pair.first.req] = window
        judged = {reqs: self._judged(window, is_last=False) for reqs, window in due.items()}
        for (req, other), judgement in sorted(judged.items(), key=lambda item: item[1].checkpoint_index):
            if judgement.is_fault:
                del self._windows[req][other]
                self._say(judgement, req, other)

    def finish(self) -> None:
        for req in list(self._windows | self._only_drawn):
            if not self._context.is_live:
                self._close(req)
                continue
            for other, window in self._windows[req].items():
                if (so_far := window.so_far()) and (judgement := self._judged(so_far, is_last=False)).divergence:
                    self._say(judgement, req, other)

    def _is_broken(self, pair: TwinPair) -> bool:
        return pair.first.req in self.broken or pair.second.req in self.broken

    def _close(self, req: str) -> None:
        for window in self._only_drawn.pop(req, {}).values():
            self._judged(window, is_last=False)
        for other, window in self._windows.pop(req, {}).items():
            self._say(self._judged(window, is_last=True), req, other)

    def _measure(self, batch: AlignedStep, pairs: list[TwinPair]) -> Distances:
        """The widest of any rank."""
        order = self._context.order
        result = Distances.unknown((len(pairs), len(order.checkpoints)))
        for rank, step in batch.steps.items():
            if not (shared := [at for at, pair in enumerate(pairs) if rank in pair.counterparts]):
                continue
            first = [(pairs[at].first.batch.steps[pairs[at].counterparts[rank]], pairs[at].first.row) for at in shared]
            recent = [each.steps[rank] for each in self._recent if rank in each.steps]
            own = self._judge.measure(rank, first, [(step, pairs[at].second.row) for at in shared], recent)
            result.widen(np.ix_(np.array(shared), order.indices(rank)), own)
        return result

    def _judged(self, window: Window, is_last: bool) -> Judgement[PairPlace]:
        # Tiny as they are, float32's errors can tip a route in another batch.
        apart = any(row.place.first[0] != row.place.second[0] and not row.lockstep for row in window.rows)
        return self._judge.judge(window, replace(self._precision, meets_ties=apart), is_last)

    def _say(self, judgement: Judgement[PairPlace], req: str, other: str) -> None:
        if not self.broken.isdisjoint((req, other)):
            return
        place, checkpoint_index = judgement.row.place, judgement.checkpoint_index
        if judgement.divergence is None:  # there are many of these, and on one rank they need no step to be read again
            ranks = [rank for rank, *_ in place.second[0]]
            ranks = ranks if len(ranks) == 1 else _ranks_that_differ(self._pair(judgement), checkpoint_index)
            self._report(rounding_note(judgement, ranks, self._context.order), checkpoint_index)
            return
        ranks = _ranks_that_differ(pair := self._pair(judgement), checkpoint_index)
        blamed = blame(pair, ranks[0], checkpoint_index, self._recent, self._earlier(pair))
        if judgement.is_fault:
            self.broken.add(blamed.twin.req)
        folder = self._context.run.segments[ranks[0]][0].path.parent
        self._report(split_finding(pair, judgement, ranks, blamed, folder), checkpoint_index)

    def _pair(self, judgement: Judgement[PairPlace]) -> TwinPair:
        place, context = judgement.row.place, self._context
        first, second = (Twin(self._index.load(places), row) for places, row in (place.first, place.second))
        facts = place.key, judgement.row.lockstep, place.outvoted, place.doubtful
        return TwinPair(first, second, context.run.headers, context.order, *facts)

    def _earlier(self, pair: TwinPair) -> Twin | None:
        """The first row that had their prefix, if an earlier step did."""
        first = self._index.lookup(np.array([pair.key], np.uint64)).get(pair.key)
        if first is None or first.suspect or first.places == pair.second.batch.places:
            return None
        try:
            return Twin(self._index.load(first.places), first.row)
        except VanishedError:
            return None


def _ranks_that_differ(pair: TwinPair, checkpoint_index: int) -> list[int]:
    widest = pair.distance_at(checkpoint_index)
    ranks = [rank for rank, distance in pair.by_rank.items() if distance[checkpoint_index] >= widest / 4]
    return ranks or list(pair.by_rank)
