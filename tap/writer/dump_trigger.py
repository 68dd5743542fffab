"""Watches the twins in each batch, and decides what `VLLM_TAP_VECTORS=split` dumps."""

import numpy as np

from tapreport.tap.checks.twins import LockstepTracker, twins_in
from tapreport.tap.format.records import Header, Step
from tapreport.tap.messages.step import RowSelection
from tapreport.tap.noise.bounds import Noise
from tapreport.tap.noise.distance import distances

MOST_SPLIT_DUMPS = 4


class DumpTrigger:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._lockstep = LockstepTracker()
        self._split: set[str] = set()  # live requests that have split already
        self._dumps = 0

    def on_step(self, step: Step, selection: RowSelection) -> tuple[list[int], list[str]]:
        """The fingerprinted rows at which twins first split, and the requests that need no more vectors."""
        self._split.difference_update(step.finished)
        digests = step.fingerprints.digests()
        history_ids = self._lockstep.advance(step, digests)
        groups = [rows for rows in twins_in(step).values() if len(rows) > 1]
        single = self._no_longer_twins(step, selection, groups)
        noise, found = Noise.of(self._header, step.weight_version), []
        for rows in groups:
            for row in rows[1:]:
                partner = next(
                    (other for other in rows if other < row and history_ids[other] == history_ids[row]), rows[0]
                )
                reqs = {step.req_of(step.rows[partner]), step.req_of(step.rows[row])}
                if digests[partner] == digests[row] or reqs & self._split:
                    continue
                distance = distances(step.fingerprints, partner, step.fingerprints, row)
                if noise.first_divergent(distance, history_ids[partner] == history_ids[row]) is not None:
                    self._split |= reqs
                    found += [partner, row]
        return found, single

    @property
    def may_dump(self) -> bool:
        return self._dumps < MOST_SPLIT_DUMPS

    def count_dump(self) -> None:
        self._dumps += 1

    def _no_longer_twins(self, step: Step, selection: RowSelection, groups: list[list[int]]) -> list[str]:
        """Requests that share a prompt, but have sampled different tokens or have split already."""
        owners = step.row_to_req
        twinned = {owners[row] for rows in groups for row in rows}
        watched = np.unique(owners[selection.dump_candidates[~selection.forced_dump]]).tolist()
        return [step.reqs[owner] for owner in watched if owner not in twinned or step.reqs[owner] in self._split]
