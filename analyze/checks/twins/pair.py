"""Two twin rows, measured against each other on every rank."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapreport.analyze.reader.aligned_step import AlignedStep
from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.tap.format.records import Header
from tapreport.tap.format.types import Floats
from tapreport.tap.noise.distance import distances


@dataclass(frozen=True)
class Twin:
    batch: AlignedStep
    row: int

    @property
    def req(self) -> str:
        return self.batch.req(self.row)

    @property
    def step(self) -> int:
        return self.batch.first_rank.step

    @property
    def pos(self) -> int:
        return int(self.batch.first_rank.positions[self.batch.first_rank.rows[self.row]])

    @property
    def phase(self) -> str:
        return self.batch.first_rank.phase_of(self.batch.first_rank.rows[self.row])


@dataclass(frozen=True)
class TwinPair:
    first: Twin  # the earlier one, or the one that the majority agrees with
    second: Twin
    headers: dict[int, Header]
    order: CheckpointOrder
    lockstep: bool = False
    outvoted: bool = False  # `second` stands against two or more that agree
    repeats: bool = False  # `second` has the same batch as `first` had, and a bit-identical past

    @cached_property
    def counterparts(self) -> dict[int, int]:
        """For each of the second's ranks, the first's rank with the same shard. They differ across replicas."""
        by_shard = {self._shard(rank): rank for rank in self.first.batch.steps}
        return {rank: by_shard[self._shard(rank)] for rank in self.second.batch.steps if self._shard(rank) in by_shard}

    @cached_property
    def by_rank(self) -> dict[int, Floats]:
        result = {}
        for rank, counterpart in self.counterparts.items():
            a, b = self.first.batch.steps[counterpart].fingerprints, self.second.batch.steps[rank].fingerprints
            result[rank] = self.order.spread(rank, distances(a, self.first.row, b, self.second.row), np.nan)
        return result

    @cached_property
    def distance(self) -> Floats:
        """The largest distance on any rank, for each checkpoint."""
        return np.asarray(np.fmax.reduce([np.full(len(self.order.checkpoints), np.nan), *self.by_rank.values()]))

    @property
    def compared(self) -> int:
        return int((~np.isnan(self.distance)).sum())

    def _shard(self, rank: int) -> tuple[int, int, int]:
        header = self.headers[rank]
        return header.coords.pp, header.coords.tp, len(header.checkpoints)
