"""A step on the ranks that fingerprinted the same rows."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Hashes

from .stream import StepGroup

Places = tuple[tuple[int, ...], ...]  # each a rank, a segment and an offset


@dataclass(frozen=True)
class AlignedStep:
    steps: dict[int, Step]
    places: Places

    @classmethod
    def of(cls, group: StepGroup[Step]) -> "AlignedStep":
        lead = group.first_rank

        def alike(step: Step) -> bool:
            return lead.shares_batch(step) or (step.reqs == lead.reqs and np.array_equal(step.rows, lead.rows))

        steps = {rank: step for rank, step in group.records.items() if alike(step)}
        return cls(steps, tuple((rank, *group.places[rank]) for rank in steps))

    @cached_property
    def first_rank(self) -> Step:
        return next(iter(self.steps.values()))

    @cached_property
    def digests(self) -> Hashes:
        """One number for each row, equal only if all its fingerprints on all ranks are."""
        return reduce(np.add, [step.fingerprints.digests() for step in self.steps.values()])

    @cached_property
    def reqs(self) -> list[str]:
        """For each row."""
        return [self.first_rank.reqs[owner] for owner in self.first_rank.row_to_req.tolist()]

    def req(self, row: int) -> str:
        return self.reqs[row]
