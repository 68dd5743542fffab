"""Finds each row's twins, in its batch and before it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace

import numpy as np

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.reader.aligned_step import AlignedStep
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.errors import VanishedError
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count, faint_faults
from tapreport.analyze.result.store import PairStep
from tapreport.tap.checks.twins import LockstepTracker
from tapreport.tap.checks.weight_history import TwinKeys, WeightHistory
from tapreport.tap.format import roles
from tapreport.tap.format.records import Step, has_role
from tapreport.tap.format.types import Hashes
from tapreport.tap.noise.gaps import gap_scale
from tapreport.tap.noise.precision import Precision
from tapreport.tap.noise.scales import tipping_hides

from .index import FirstRow, PrefixIndex
from .pair import Twin, TwinPair
from .splits import SplitFinder


def _with_a_twin(keys: Hashes, earlier: Collection[int]) -> dict[int, list[int]]:
    """The rows by key, in batch order, for the keys that two rows have or that were seen `earlier`."""
    ordered = np.sort(keys)
    shared = {*ordered[1:][ordered[1:] == ordered[:-1]].tolist(), *earlier} - {0}
    groups = defaultdict(list)
    for row, key in enumerate(keys.tolist()) if shared else ():
        if key in shared:
            groups[key].append(row)
    return groups


class TwinCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers, self._order = context.run.headers, context.order
        self._index = PrefixIndex(context)
        self._splits = SplitFinder(context, self._index, self.report)
        self._lockstep, self._weights = LockstepTracker(), WeightHistory()
        self._last_match: dict[str, tuple[str, int]] = {}  # the earlier twin and the position of a request's last match
        self._gap_scales: dict[str, float] = {}
        # A float32 state can round differently while no 16-bit value around it does, and that leaves twins in lockstep.
        is_short = next(iter(self._headers.values())).dtype != "float32"
        self._states = {rank: has_role(h.checkpoints, roles.STATE) & is_short for rank, h in self._headers.items()}
        self._identical = self._unkeyed = self._mixed = self._gone = 0
        self._has_journal = False

    def warm_up(self, group: StepGroup[Step]) -> None:
        self._advance(group, AlignedStep.of(group))

    def on_step(self, group: StepGroup[Step]) -> None:
        batch = AlignedStep.of(group)
        lead = batch.first_rank
        history_ids, keys = self._advance(group, batch)
        if not len(lead.rows):
            self._has_journal |= lead.journal is not None
            return
        self._unkeyed += int(np.count_nonzero((lead.keys == 0) & self.context.wanted(lead)[lead.row_to_req]))
        self._mixed += sum(req in keys.mixed and self.context.selects(req) for req in batch.reqs) if keys.mixed else 0
        pairs: list[TwinPair] = []
        firsts, is_new = self._index.lookup(keys.keys), keys.keys != 0
        for key, rows in _with_a_twin(keys.keys, firsts).items():
            row = rows[0] if len(rows) == 1 else self._within_batch(batch, rows, history_ids, keys, pairs)
            is_new[rows] = False
            found = self._against_first(firsts[key], self._twin(batch, row), keys) if key in firsts else None
            pairs += found or []
            is_new[row] = found is None
        self._splits.add(batch, pairs)
        self._index.add(batch, keys, np.flatnonzero(is_new), self._splits.broken, self._gap_scales)

    def finish(self) -> None:
        self._splits.finish()

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')} against a twin, {self._identical:,} of them bit-identical"
        otherwise = "no two rows share a token prefix: send the same request twice"
        if self._has_journal:
            otherwise = "no two rows with fingerprints share a token prefix: send it twice, with tapdump in its id"
        spots = {
            "whose earlier tokens were not recorded": self._unkeyed,
            "whose twin left the disk during the report": self._gone,
            "whose cache is partly from older weights have as twins only rows with the same history": self._mixed,
        }
        unchecked = [Coverage("twin_rows", False, reason=f"{count(n, 'row')} {why}") for why, n in spots.items() if n]
        if self._identical < self.rows:
            precision = Precision.of(header := next(iter(self._headers.values())))
            reasons = faint_faults(precision.dtype, header.level == "deep", precision.flips_routes)
            reasons += tipping_hides(self._order.checkpoints)
            unchecked += [Coverage("faint faults", False, reason=reason) for reason in reasons]
        return [Coverage.of("pairs", self.rows, detail, otherwise), *unchecked]

    def _advance(self, group: StepGroup[Step], batch: AlignedStep) -> tuple[list[Hashable], TwinKeys]:
        lead = batch.first_rank
        self._splits.begin_step(batch)
        # A request whose cache is known to be damaged is no witness against the one that was asked for.
        events = (each for step in batch.steps.values() if step.audit for each in step.audit.events if each.is_fault)
        self._splits.broken.update(req for each in events for req in each.victims if not self.context.selects(req))
        for req in lead.finished:
            self._last_match.pop(req, None)
            self._gap_scales.pop(req, None)
        self._gap_scales.update((new.req, gap_scale(new)) for new in group.records[max(group.records)].admitted)
        digests = batch.digests
        for rank, step in batch.steps.items():
            if self._states[rank].any():
                digests = digests - step.fingerprints.hashes[:, self._states[rank]].sum(1)
        return self._lockstep.advance(lead, digests), self._weights.advance(lead)

    def _twin(self, batch: AlignedStep, row: int) -> Twin:
        return Twin(batch, row, self._gap_scales.get(batch.req(row), np.nan))

    def _within_batch(
        self, batch: AlignedStep, rows: list[int], history_ids: list[Hashable], keys: TwinKeys, found: list[TwinPair]
    ) -> int:
        """Compares a prefix's rows with each other, and returns the one that most agree with."""
        votes = Counter(batch.digests[rows].tolist())
        rows = sorted(rows, key=lambda row: (batch.req(row) in self._splits.broken, -votes[int(batch.digests[row])]))
        cohorts = defaultdict(list)
        for row in rows:
            cohorts[history_ids[row]].append(row)
        whole = self._is_whole(batch)
        for row in rows[1:]:
            leader = cohorts[history_ids[row]][0]
            partner = rows[0] if leader == row else leader
            mine, theirs = int(batch.digests[row]), int(batch.digests[partner])
            first, second = self._twin(batch, partner), self._twin(batch, row)
            if mine == theirs:
                self._count_identical(first.req, first.step, second)
            else:
                facts = (
                    whole and partner == leader,
                    votes[theirs] > votes[mine],
                    not keys.doubtful.isdisjoint((first.req, second.req)),
                )
                found += self._compare(TwinPair(first, second, self._headers, self._order, int(keys.keys[row]), *facts))
        return rows[0]

    def _against_first(self, first: FirstRow, twin: Twin, keys: TwinKeys) -> list[TwinPair] | None:
        """None if a live server has thinned or deleted the first row's step since it was read."""
        if not self._wanted(first.req, twin.req):
            return []
        if first.digest == int(twin.batch.digests[twin.row]):
            self._last_match[twin.req] = first.req, twin.pos
            self._count_identical(first.req, first.step, twin)
            return []
        try:
            earlier = Twin(self._index.load(first.places), first.row, first.gap_scale or np.nan)
            for step in earlier.batch.steps.values():
                step.fingerprints.sketch(first.row)  # which reads it, and keeps it
        except VanishedError:
            self._gone += 1
            return None
        pair = TwinPair(
            earlier, twin, self._headers, self._order, int(keys.keys[twin.row]), self._repeats(earlier, twin)
        )
        return self._compare(replace(pair, doubtful=first.doubtful or twin.req in keys.doubtful), first.suspect)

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

    def _compare(self, pair: TwinPair, is_suspect: bool = False) -> list[TwinPair]:
        """Counts and lists the comparison, and returns it if the rows differ and have yet to be judged."""
        first, second = pair.first, pair.second
        if not self._wanted(first.req, second.req) or not pair.by_hash[0].any():
            return []
        compared, differs = pair.by_hash
        self.rows += 1
        self._identical += not differs.any()
        if self.context.all_pairs:
            differing = self._order.differing(differs)
            widest = float(np.fmax.reduce(np.concatenate(list(pair.by_rank.values()))))
            facts = next(iter(differing), None), len(differing), int(compared.sum()), widest
            self.context.store.add_pair(PairStep(second.step, second.pos, second.req, first.req, first.step, *facts))
        return [pair] if differs.any() and not is_suspect else []

    def _count_identical(self, req: str, step: int, twin: Twin) -> None:
        if not self._wanted(req, twin.req) or not twin.batch.digests[twin.row]:
            return
        self.rows += 1
        self._identical += 1
        self.context.draw_identical(twin.pos, twin.batch.steps, twin.row)
        if self.context.all_pairs:
            compared = int(TwinPair(twin, twin, self._headers, self._order).by_hash[0].sum())
            self.context.store.add_pair(PairStep(twin.step, twin.pos, twin.req, req, step, None, 0, compared, 0.0))

    def _wanted(self, req: str, other: str) -> bool:
        return self.context.selects(req) or self.context.selects(other)
