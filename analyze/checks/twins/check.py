"""Finds each row's twins, in its batch and before it, and judges where they split."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tapreport.analyze.checks.base import Check, Context, Reported
from tapreport.analyze.reader.aligned_step import AlignedStep
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.store import PairStep
from tapreport.tap.checks.twins import LockstepTracker, twins_in
from tapreport.tap.format.records import Step
from tapreport.tap.noise.bounds import Noise

from . import origin
from .blame import blame
from .bounds import TwinBounds
from .history import TwinHistory
from .index import FirstRow, PrefixIndex
from .pair import Twin, TwinPair
from .wording import split_finding

_BROKEN = "broken"  # said of a request that has split from a twin. What follows is a consequence.


class TwinCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers = context.run.headers
        self._order = context.order
        self._index = PrefixIndex(context)
        header = next(iter(self._headers.values()))
        self._history = TwinHistory(header, self._order)
        self._bounds = TwinBounds(header, self._order, self._history)
        self._lockstep = LockstepTracker()
        self._last_match: dict[str, tuple[str, int]] = {}  # the earlier twin and the position of a request's last match
        self._reported = Reported()
        self._recent: deque[AlignedStep] = deque(maxlen=4)
        self._identical = self._unkeyed = 0
        self._unjudged: Counter[str] = Counter()

    def warm_up(self, group: StepGroup[Step]) -> None:
        batch = AlignedStep.of(group.records)
        self._recent.append(batch)
        self._lockstep.advance(batch.first_rank, batch.digests)

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        batch = AlignedStep.of(group.records)
        lead = batch.first_rank
        for req in lead.finished:
            self._last_match.pop(req, None)
        self._history.forget_finished(lead)
        history_ids = self._lockstep.advance(lead, batch.digests)
        self._unkeyed += int(np.count_nonzero((lead.keys == 0) & self.context.wanted(lead)[lead.row_to_req]))
        comparisons: list[TwinPair] = []
        new_rows, firsts = [], self._index.lookup(lead)
        for key, rows in twins_in(lead).items():
            representative = rows[0] if len(rows) == 1 else self._within_batch(batch, rows, history_ids, comparisons)
            if first := firsts.get(key):
                comparisons += self._against_first(first, Twin(batch, representative))
            else:
                new_rows.append(representative)
        if comparisons:
            self._judge(comparisons)
        self._index.add(group, batch, [(row, self._is_broken(batch.req(row))) for row in new_rows])
        self._recent.append(batch)

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')} against a twin, {self._identical:,} of them bit-identical"
        otherwise = "no two rows share a token prefix: send the same request twice"
        spots = [f"{count(rows, 'row')} that differ from a twin: {why}" for why, rows in self._unjudged.items()]
        if self._unkeyed:
            spots.append(f"{count(self._unkeyed, 'row')} whose earlier tokens were not recorded")
        unchecked = [Coverage("twin_rows", False, reason=spot) for spot in spots]
        return [Coverage.of("pairs", self.rows, detail, otherwise), *unchecked]

    def _judge(self, comparisons: list[TwinPair]) -> None:
        # The earliest checkpoint first, as a request's later rows inherit a difference through attention.
        judged = [(*self._bounds.judge(pair), pair) for pair in comparisons]
        for checkpoint_index, noise, pair in sorted(judged, key=lambda each: np.inf if each[0] is None else each[0]):
            self.context.draw(pair.second.pos, pair.distance, noise, pair.lockstep)
            if checkpoint_index is not None and not self._is_broken(pair.second.req):
                pair, checkpoint_index = origin.earliest(pair, checkpoint_index, comparisons, noise)
            self._report_split(pair, checkpoint_index, noise)

    def _within_batch(
        self, batch: AlignedStep, rows: list[int], history_ids: list[Hashable], found: list[TwinPair]
    ) -> int:
        """Compares a prefix's rows with each other, and returns the one that most agree with."""
        votes = Counter(batch.digests[rows].tolist())
        rows = sorted(rows, key=lambda row: (self._is_broken(batch.req(row)), -votes[int(batch.digests[row])]))
        cohorts = defaultdict(list)
        for row in rows:
            cohorts[history_ids[row]].append(row)
        whole = self._is_whole(batch)
        for row in rows[1:]:
            leader = cohorts[history_ids[row]][0]
            partner = rows[0] if leader == row else leader
            mine, theirs = int(batch.digests[row]), int(batch.digests[partner])
            first, second = Twin(batch, partner), Twin(batch, row)
            if mine == theirs:
                self._count_identical(first.req, first.step, second)
            else:
                lockstep, outvoted = whole and partner == leader, votes[theirs] > votes[mine]
                pair = TwinPair(first, second, self._headers, self._order, lockstep, outvoted)
                if whole and not lockstep and self._history.in_lockstep(pair):
                    pair = replace(pair, lockstep=True)
                found += self._compare(pair)
        return rows[0]

    def _against_first(self, first: FirstRow, twin: Twin) -> list[TwinPair]:
        if not self._wanted(first.req, twin.req):
            return []
        if first.digest == int(twin.batch.digests[twin.row]):
            self._last_match[twin.req] = first.req, twin.pos
            self._count_identical(first.req, first.step, twin)
            return []
        earlier = Twin(self._index.load(first.batch), first.row)
        pair = TwinPair(earlier, twin, self._headers, self._order, repeats=self._repeats(earlier, twin))
        counted = self._compare(pair)
        return [] if first.suspect else counted

    def _is_whole(self, batch: AlignedStep) -> bool:
        """With a pipeline stage missing, a split may have begun out of sight and grown."""
        stages = {self._headers[rank].coords.pp for rank in batch.steps}
        return stages == set(range(len(stages)))

    def _repeats(self, earlier: Twin, twin: Twin) -> bool:
        """As when a request is sent twice to an idle server. The same kernels then get the same numbers."""
        then, now = earlier.batch.first_rank, twin.batch.first_rank
        start = now.device_computed[now.row_to_req[twin.row]]
        other, pos = self._last_match.get(twin.req, (None, -1))
        return bool(
            (start == 0 or (other == earlier.req and pos >= start - 1))
            and np.array_equal(then.tokens, now.tokens)
            and np.array_equal(then.positions, now.positions)
            and self._is_whole(twin.batch)
            and next(iter(self._headers.values())).sizes.dp == 1  # replicas may pool their batches
        )

    def _compare(self, pair: TwinPair) -> list[TwinPair]:
        """Counts and lists the comparison, and returns it if the rows differ."""
        first, second = pair.first, pair.second
        if not self._wanted(first.req, second.req):
            return []
        # After a split nothing more is said of a request, so the sketches are read only to be shown.
        unshown = not (self.context.all_pairs or self.context.heat)
        if unshown and (self._is_broken(first.req) or self._is_broken(second.req)) and _hashes_differ(pair):
            self.rows += 1
            return []
        if not pair.compared:
            return []
        self._history.add(pair)
        differing = self._order.differing(pair.distance)
        self.rows += 1
        self._identical += not differing
        if self.context.all_pairs:
            facts = next(iter(differing), None), len(differing), pair.compared, float(np.nanmax(pair.distance))
            self.context.store.add_pair(PairStep(second.step, second.pos, second.req, first.req, first.step, *facts))
        return [pair] if differing else []

    def _count_identical(self, req: str, step: int, twin: Twin) -> None:
        if not self._wanted(req, twin.req) or not twin.batch.digests[twin.row]:
            return
        self.rows += 1
        self._identical += 1
        self._history.add_identical(twin.req, req, twin.pos)
        self.context.draw_identical(twin.pos, twin.batch.steps, twin.row)
        if self.context.all_pairs:
            compared = TwinPair(twin, twin, self._headers, self._order).compared
            self.context.store.add_pair(PairStep(twin.step, twin.pos, twin.req, req, step, None, 0, compared, 0.0))

    def _report_split(self, pair: TwinPair, first_divergent: int | None, noise: Noise) -> None:
        first, second = pair.first, pair.second
        if self._is_broken(first.req) or self._is_broken(second.req):
            return
        if first_divergent is None:
            if noise.caveat and np.nanmax(pair.distance) > noise.tight:
                self._unjudged[noise.caveat] += 1
            if self._reported.has(first.req, (second.req,)) or not self._reported.is_new(second.req, (first.req,)):
                return
        checkpoint_index = int((pair.distance > 0).argmax()) if first_divergent is None else first_divergent
        ranks = [
            rank
            for rank, distance in pair.by_rank.items()
            if distance[checkpoint_index] >= pair.distance[checkpoint_index] / 4
        ]
        blamed = (
            None
            if first_divergent is None
            else blame(pair, ranks[0], checkpoint_index, self._recent, self._earlier(second))
        )
        if blamed:
            self._reported.is_new(blamed.twin.req, _BROKEN)
        folder = self.context.run.segments[ranks[0]][0].path.parent
        self.report(split_finding(pair, checkpoint_index, ranks, noise, blamed, folder), checkpoint_index)

    def _earlier(self, twin: Twin) -> Twin | None:
        first = self._index.lookup(twin.batch.first_rank).get(int(twin.batch.first_rank.keys[twin.row]))
        return Twin(self._index.load(first.batch), first.row) if first and not first.suspect else None

    def _is_broken(self, req: str) -> bool:
        return self._reported.has(req, _BROKEN)

    def _wanted(self, req: str, other: str) -> bool:
        return self.context.req in req or self.context.req in other


def _hashes_differ(pair: TwinPair) -> bool:
    for rank, counterpart in pair.counterparts.items():
        mine = pair.second.batch.steps[rank].fingerprints.hashes[pair.second.row]
        theirs = pair.first.batch.steps[counterpart].fingerprints.hashes[pair.first.row]
        if np.count_nonzero((mine != theirs) & (mine != 0) & (theirs != 0)):
            return True
    return False
