"""Finds each row's twins, in its batch and before it, and judges where they split."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from ....tap.noise import Noise
from ....tap.record import Step
from ....tap.twins import Lineage, twins_in
from ...findings import Coverage
from ...phrases import count
from ...scratch import PairStep
from ...stream import Moment
from ..base import Check, Context, Reported
from . import origin
from .blame import blame
from .bounds import Bounds
from .comparison import Comparison, Twin
from .index import Batch, First, Index
from .pasts import Pasts
from .wording import split_finding

_BROKEN = "broken"  # said of a request that has split from a twin. What follows is a consequence.


class Pairs(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers = context.run.headers
        self._order = context.order
        self._index = Index(context)
        header = next(iter(self._headers.values()))
        self._pasts = Pasts(header, self._order)
        self._bounds = Bounds(header, self._order, self._pasts)
        self._lineage = Lineage()
        self._abreast: dict[str, tuple[str, int]] = {}  # the earlier twin and the position of a request's last match
        self._reported = Reported()
        self._recent: deque[Batch] = deque(maxlen=4)
        self._identical = self._unkeyed = 0
        self._unjudged: Counter[str] = Counter()

    def prime(self, moment: Moment[Step]) -> None:
        batch = Batch.of(moment.records)
        self._recent.append(batch)
        self._lineage.advance(batch.lead, batch.digests)

    def see(self, moment: Moment[Step]) -> None:
        self._reported.update(moment)
        batch = Batch.of(moment.records)
        lead = batch.lead
        for req in lead.finished:
            self._abreast.pop(req, None)
        self._pasts.forget_finished(lead)
        marks = self._lineage.advance(lead, batch.digests)
        self._unkeyed += int(np.count_nonzero((lead.keys == 0) & self.context.wanted(lead)[lead.row_owners]))
        comparisons: list[Comparison] = []
        new_rows, firsts = [], self._index.lookup(lead)
        for key, rows in twins_in(lead).items():
            spokesman = rows[0] if len(rows) == 1 else self._within_batch(batch, rows, marks, comparisons)
            if first := firsts.get(key):
                comparisons += self._against_first(first, Twin(batch, spokesman))
            else:
                new_rows.append(spokesman)
        if comparisons:
            self._judge(comparisons)
        self._index.add(moment, batch, [(row, self._is_broken(batch.req(row))) for row in new_rows])
        self._recent.append(batch)

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')} against a twin, {self._identical:,} of them bit-identical"
        otherwise = "no two rows share a token prefix: send the same request twice"
        spots = [f"{count(rows, 'row')} that differ from a twin: {why}" for why, rows in self._unjudged.items()]
        if self._unkeyed:
            spots.append(f"{count(self._unkeyed, 'row')} whose earlier tokens were not recorded")
        unchecked = [Coverage("twin_rows", False, reason=spot) for spot in spots]
        return [Coverage.of("pairs", self.rows, detail, otherwise), *unchecked]

    def _judge(self, comparisons: list[Comparison]) -> None:
        # The earliest checkpoint first, as a request's later rows inherit a difference through attention.
        judged = [(*self._bounds.judge(pair), pair) for pair in comparisons]
        for place, noise, pair in sorted(judged, key=lambda each: np.inf if each[0] is None else each[0]):
            self.context.draw(pair.second.pos, pair.apart, noise, pair.lockstep)
            if place is not None and not self._is_broken(pair.second.req):
                pair, place = origin.earliest(pair, place, comparisons, noise)
            self._report_split(pair, place, noise)

    def _within_batch(self, batch: Batch, rows: list[int], marks: list[Hashable], found: list[Comparison]) -> int:
        """Compares a prefix's rows with each other, and returns the one that most agree with."""
        votes = Counter(batch.digests[rows].tolist())
        rows = sorted(rows, key=lambda row: (self._is_broken(batch.req(row)), -votes[int(batch.digests[row])]))
        cohorts = defaultdict(list)
        for row in rows:
            cohorts[marks[row]].append(row)
        whole = self._is_whole(batch)
        for row in rows[1:]:
            leader = cohorts[marks[row]][0]
            partner = rows[0] if leader == row else leader
            mine, theirs = int(batch.digests[row]), int(batch.digests[partner])
            first, second = Twin(batch, partner), Twin(batch, row)
            if mine == theirs:
                self._count_identical(first.req, first.step, second)
            else:
                lockstep, outvoted = whole and partner == leader, votes[theirs] > votes[mine]
                pair = Comparison(first, second, self._headers, self._order, lockstep, outvoted)
                if whole and not lockstep and self._pasts.in_lockstep(pair):
                    pair = replace(pair, lockstep=True)
                found += self._compare(pair)
        return rows[0]

    def _against_first(self, first: First, twin: Twin) -> list[Comparison]:
        if not self._wanted(first.req, twin.req):
            return []
        if first.digest == int(twin.batch.digests[twin.row]):
            self._abreast[twin.req] = first.req, twin.pos
            self._count_identical(first.req, first.step, twin)
            return []
        earlier = Twin(self._index.load(first.batch), first.row)
        pair = Comparison(earlier, twin, self._headers, self._order, repeats=self._repeats(earlier, twin))
        counted = self._compare(pair)
        return [] if first.suspect else counted

    def _is_whole(self, batch: Batch) -> bool:
        """With a pipeline stage missing, a split may have begun out of sight and grown."""
        stages = {self._headers[rank].coords.pp for rank in batch.steps}
        return stages == set(range(len(stages)))

    def _repeats(self, earlier: Twin, twin: Twin) -> bool:
        """As when a request is sent twice to an idle server. The same kernels then get the same numbers."""
        then, now = earlier.batch.lead, twin.batch.lead
        start = now.device_computed[now.row_owners[twin.row]]
        other, pos = self._abreast.get(twin.req, (None, -1))
        return bool(
            (start == 0 or (other == earlier.req and pos >= start - 1))
            and np.array_equal(then.tokens, now.tokens)
            and np.array_equal(then.positions, now.positions)
            and self._is_whole(twin.batch)
            and next(iter(self._headers.values())).sizes.dp == 1  # replicas may pool their batches
        )

    def _compare(self, pair: Comparison) -> list[Comparison]:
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
        self._pasts.add(pair)
        differing = self._order.differing(pair.apart)
        self.rows += 1
        self._identical += not differing
        if self.context.all_pairs:
            facts = next(iter(differing), None), len(differing), pair.compared, float(np.nanmax(pair.apart))
            self.context.scratch.add_pair(PairStep(second.step, second.pos, second.req, first.req, first.step, *facts))
        return [pair] if differing else []

    def _count_identical(self, req: str, step: int, twin: Twin) -> None:
        if not self._wanted(req, twin.req) or not twin.batch.digests[twin.row]:
            return
        self.rows += 1
        self._identical += 1
        self._pasts.add_identical(twin.req, req, twin.pos)
        self.context.draw_identical(twin.pos, twin.batch.steps, twin.row)
        if self.context.all_pairs:
            compared = Comparison(twin, twin, self._headers, self._order).compared
            self.context.scratch.add_pair(PairStep(twin.step, twin.pos, twin.req, req, step, None, 0, compared, 0.0))

    def _report_split(self, pair: Comparison, culprit: int | None, noise: Noise) -> None:
        first, second = pair.first, pair.second
        if self._is_broken(first.req) or self._is_broken(second.req):
            return
        if culprit is None:
            if noise.caveat and np.nanmax(pair.apart) > noise.tight:
                self._unjudged[noise.caveat] += 1
            if self._reported.has(first.req, (second.req,)) or not self._reported.is_new(second.req, (first.req,)):
                return
        place = int((pair.apart > 0).argmax()) if culprit is None else culprit
        ranks = [rank for rank, apart in pair.by_rank.items() if apart[place] >= pair.apart[place] / 4]
        blamed = None if culprit is None else blame(pair, ranks[0], place, self._recent, self._earlier(second))
        if blamed:
            self._reported.is_new(blamed.twin.req, _BROKEN)
        folder = self.context.run.pieces[ranks[0]][0].path.parent
        self.report(split_finding(pair, place, ranks, noise, blamed, folder), place)

    def _earlier(self, twin: Twin) -> Twin | None:
        first = self._index.lookup(twin.batch.lead).get(int(twin.batch.lead.keys[twin.row]))
        return Twin(self._index.load(first.batch), first.row) if first and not first.suspect else None

    def _is_broken(self, req: str) -> bool:
        return self._reported.has(req, _BROKEN)

    def _wanted(self, req: str, other: str) -> bool:
        return self.context.req in req or self.context.req in other


def _hashes_differ(pair: Comparison) -> bool:
    for rank, counterpart in pair.counterparts.items():
        mine = pair.second.batch.steps[rank].prints.hashes[pair.second.row]
        theirs = pair.first.batch.steps[counterpart].prints.hashes[pair.first.row]
        if np.count_nonzero((mine != theirs) & (mine != 0) & (theirs != 0)):
            return True
    return False
