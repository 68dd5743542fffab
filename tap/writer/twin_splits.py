"""Watches the twins in each batch for a split, which is an alert, and what `VLLM_TAP_VECTORS=split` dumps."""

from typing import NamedTuple

import numpy as np

from tapreport.tap.checks.twins import LockstepTracker, twins_in
from tapreport.tap.checks.weight_history import WeightHistory
from tapreport.tap.format.audit import Event
from tapreport.tap.format.fingerprints import cells_of
from tapreport.tap.format.records import Header, Step
from tapreport.tap.format.types import Hashes, Ints
from tapreport.tap.messages.step import RowSelection
from tapreport.tap.noise.distance import Distances, usual_norms
from tapreport.tap.noise.divergence import DivergenceDetector
from tapreport.tap.noise.floor import ComparedRows, Floor
from tapreport.tap.noise.precision import Precision


class Splits(NamedTuple):
    rows: list[int]  # the fingerprinted rows at which twins first split
    events: list[Event]
    no_longer_twins: list[str]  # the requests that need no more vectors


class TwinSplits:
    def __init__(self, header: Header) -> None:
        self._header, self._precision = header, Precision.of(header)
        self._weights = WeightHistory()
        self._earlier: Step | None = None
        self._split: set[str] = set()  # live requests that have split already

    def on_step(self, step: Step, selection: RowSelection) -> Splits:
        self._split.difference_update(step.finished)
        keys, (earlier, self._earlier) = self._weights.advance(step), (self._earlier, step)
        twins = _with_a_twin(keys.keys)
        groups = [twins[group].tolist() for group in twins_in(keys.keys[twins]).values()] if len(twins) else []
        single = self._no_longer_twins(step, selection, groups) if len(selection.dump_candidates) else []
        digests = step.fingerprints.digests()
        groups = [group for group in groups if len(set(digests[group].tolist())) > 1]
        pairs = self._differing(step, groups, earlier) if groups else []
        found = self._diverging(step, np.array(pairs)) if pairs else []
        rows = [row for pair, _ in found for row in pair]
        self._split.update(_reqs_of(step, *rows))
        events = [self._event(step, *each) for each in found if keys.doubtful.isdisjoint(_reqs_of(step, *each[0]))]
        return Splits(rows, events, single)

    def _differing(self, step: Step, groups: list[list[int]], earlier: Step | None) -> list[tuple[int, int, bool]]:
        """Two rows each, and whether they are in lockstep. Their last rows stand for all that came before."""
        lockstep, digests, pairs = LockstepTracker(), step.fingerprints.digests(), []
        if earlier:
            lockstep.advance(earlier, earlier.fingerprints.digests())
        history_ids = lockstep.advance(step, digests)
        followed = {*(earlier.reqs if earlier else ()), *(request.req for request in step.admitted)}
        for rows in groups:
            for row in rows[1:]:
                partner = next((r for r in rows if r < row and history_ids[r] == history_ids[row]), rows[0])
                if digests[partner] != digests[row] and self._split.isdisjoint(_reqs_of(step, partner, row)):
                    alike = history_ids[partner] == history_ids[row] and followed >= _reqs_of(step, partner, row)
                    pairs.append((partner, row, alike))
        return pairs

    def _event(self, step: Step, pair: list[int], column: int) -> Event:
        other, token = step.rows[pair]
        place = step.req_of(token), int(step.positions[token]), step.step, [self._header.checkpoints[column].name]
        return Event("pair_split", *place, other_req=step.req_of(other), detail={"row": pair[1]})

    def _diverging(self, step: Step, pairs: Ints) -> list[tuple[list[int], int]]:
        """Each of `pairs` is two rows, and whether they are in lockstep. Returns rows, with a checkpoint's index."""
        checkpoints, tokens = self._header.checkpoints, step.rows[pairs[:, 1]]
        first, second = (cells_of([(step.fingerprints, row) for row in rows]) for rows in pairs.T[:2].tolist())
        discrete = np.array([each.discrete for each in checkpoints], bool)
        distances = Distances.between(first, second, usual_norms(np.concatenate([first, second])), discrete)
        owners = step.token_to_req[tokens]
        rows = ComparedRows(owners, step.positions[tokens], step.tokens[tokens], ~step.prefill[owners], pairs[:, 2] > 0)
        found = DivergenceDetector(Floor.of(distances, checkpoints, rows, self._precision)).faults()
        return [(pair, each.checkpoint_index) for each in found for pair in pairs[each.pairs, :2].tolist()]

    def _no_longer_twins(self, step: Step, selection: RowSelection, groups: list[list[int]]) -> list[str]:
        """Requests that share a prompt, but have sampled different tokens or have split already."""
        owners = step.row_to_req
        twinned = {owners[row] for rows in groups for row in rows}
        watched = np.unique(owners[selection.dump_candidates[~selection.forced_dump]]).tolist()
        return [step.reqs[owner] for owner in watched if owner not in twinned or step.reqs[owner] in self._split]


def _with_a_twin(keys: Hashes) -> Ints:
    ordered = np.sort(keys)
    repeated = ordered[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)]
    if not len(repeated):
        return np.zeros(0, np.int64)
    return np.flatnonzero(repeated[repeated.searchsorted(keys) % len(repeated)] == keys)


def _reqs_of(step: Step, *rows: int) -> set[str]:
    return {step.req_of(step.rows[row]) for row in rows}
