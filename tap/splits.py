"""The writer's watch on twins in one batch, which decides what `VLLM_TAP_VECTORS=split` dumps."""

import numpy as np

from .frame import Frame
from .noise import Noise
from .prints import distances
from .record import Header, Step
from .rows import Roster
from .twins import Lineage, twins_in

MOST_SPLIT_DUMPS = 4


class SplitWatch:
    def __init__(self, header: Header, roster: Roster) -> None:
        self._header, self._roster = header, roster
        self._lineage = Lineage()
        self._split: set[str] = set()  # live requests that have split already
        self._dumps = 0

    def new_splits(self, frame: Frame, step: Step) -> list[int]:
        """The fingerprinted rows at which twins first leave the noise in this step."""
        self._split.difference_update(step.finished)
        digests = step.prints.digests()
        marks = self._lineage.advance(step, digests)
        groups = [rows for rows in twins_in(step).values() if len(rows) > 1]
        self._release_loners(frame, step, groups)
        noise, found = Noise.of(self._header, step.weights), []
        for rows in groups:
            for row in rows[1:]:
                partner = next((other for other in rows if other < row and marks[other] == marks[row]), rows[0])
                reqs = {step.req_of(step.rows[partner]), step.req_of(step.rows[row])}
                if digests[partner] == digests[row] or reqs & self._split:
                    continue
                apart = distances(step.prints, partner, step.prints, row)
                if noise.culprit(apart, marks[partner] == marks[row]) is not None:
                    self._split |= reqs
                    found += [partner, row]
        return found

    @property
    def may_dump(self) -> bool:
        return self._dumps < MOST_SPLIT_DUMPS

    def count_dump(self) -> None:
        self._dumps += 1
        if not self.may_dump:
            self._roster.watch_twins = False

    def _release_loners(self, frame: Frame, step: Step, groups: list[list[int]]) -> None:
        """Requests that share a prompt but have sampled different tokens need not be held any longer."""
        owners = step.row_owners
        twinned = {owners[row] for rows in groups for row in rows}
        for owner in np.unique(owners[frame.plan.held[~frame.plan.ordered]]).tolist():
            if owner not in twinned or step.reqs[owner] in self._split:
                self._roster.parted.append((int(frame.batch.seats[owner]), step.reqs[owner]))
