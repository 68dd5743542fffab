"""Two twin rows, and what can be told of them on every rank."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapreport.analyze.reader.aligned_step import AlignedStep, Places
from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.tap.format.fingerprints import cells_of
from tapreport.tap.format.records import Header
from tapreport.tap.format.types import Flags, Floats
from tapreport.tap.noise.distance import Distances
from tapreport.tap.noise.gaps import signed_gaps


class Label(NamedTuple):
    """What a finding says of a twin."""

    req: str
    step: int
    phase: str


@dataclass(frozen=True)
class Twin:
    batch: AlignedStep
    row: int
    gap_scale: float = np.nan

    @property
    def req(self) -> str:
        return self.batch.req(self.row)

    @property
    def step(self) -> int:
        return self.batch.first_rank.step

    @property
    def token(self) -> int:
        """Its place in the batch."""
        return int(self.batch.first_rank.rows[self.row])

    @property
    def pos(self) -> int:
        return int(self.batch.first_rank.positions[self.token])

    @property
    def phase(self) -> str:
        return self.batch.first_rank.phase_of(self.token)

    @property
    def label(self) -> Label:
        return Label(self.req, self.step, self.phase)

    def sample(self) -> dict[str, float] | None:
        """What was sampled from it, with the gap between raw logits."""
        samples = self.batch.steps[max(self.batch.steps)].samples
        if samples is None or not len(found := np.flatnonzero(samples.row == self.token)):
            return None
        facts = {name: getattr(samples, name)[found[0]] for name in ("sampled", "argmax", "runner_up", "gap")}
        return facts | {"gap": facts["gap"] * self.gap_scale}


class PairPlace(NamedTuple):
    """What brings a pair back once its steps have left memory."""

    first: tuple[Places, int]
    second: tuple[Places, int]
    key: int
    outvoted: bool
    doubtful: bool
    labels: tuple[Label, Label]


@dataclass(frozen=True)
class TwinPair:
    first: Twin  # the earlier one, or the one that the majority agrees with
    second: Twin
    headers: dict[int, Header]
    order: CheckpointOrder
    key: int = 0
    lockstep: bool = False  # in one batch or in two equal ones, with a bit-identical past
    outvoted: bool = False  # `second` stands against two or more that agree
    doubtful: bool = False  # the cache of one may be from other weights

    @property
    def place(self) -> PairPlace:
        first, second = ((twin.batch.places, twin.row) for twin in (self.first, self.second))
        return PairPlace(first, second, self.key, self.outvoted, self.doubtful, (self.first.label, self.second.label))

    @cached_property
    def counterparts(self) -> dict[int, int]:
        """For each of the second's ranks, the first's rank with the same shard. They differ across replicas."""
        by_shard = {self._shard(rank): rank for rank in self.first.batch.steps}
        return {rank: by_shard[self._shard(rank)] for rank in self.second.batch.steps if self._shard(rank) in by_shard}

    @cached_property
    def by_hash(self) -> tuple[Flags, Flags]:
        """For each checkpoint: whether some rank has it for both, and whether they differ on some rank."""
        compared, differs = np.zeros((2, len(self.order.checkpoints)), bool)
        for rank, counterpart in self.counterparts.items():
            mine = self.second.batch.steps[rank].fingerprints.hashes[self.second.row]
            theirs = self.first.batch.steps[counterpart].fingerprints.hashes[self.first.row]
            both = (mine != 0) & (theirs != 0)
            compared[self.order.indices(rank)] |= both
            differs[self.order.indices(rank)] |= both & (mine != theirs)
        return compared, differs

    @cached_property
    def by_rank(self) -> dict[int, Floats]:
        """Each rank's distances, relative to the larger row."""
        result = {}
        for rank, counterpart in self.counterparts.items():
            sides = (self.first, counterpart), (self.second, rank)
            first, second = (cells_of([(twin.batch.steps[own].fingerprints, twin.row)]) for twin, own in sides)
            discrete = np.array([each.discrete for each in self.headers[rank].checkpoints], bool)
            larger = np.maximum(first["norm"], second["norm"]).astype(np.float64)
            result[rank] = self.order.spread(
                rank, Distances.between(first, second, larger, discrete).distance[0], np.nan
            )
        return result

    def distance_at(self, checkpoint_index: int) -> float:
        """The largest on any rank."""
        return float(np.fmax.reduce([np.nan, *(own[checkpoint_index] for own in self.by_rank.values())]))

    def moved(self) -> float:
        """If they have other best or sampled tokens: how far their two best logits moved against each other."""
        first, second = self.first.sample(), self.second.sample()
        if not (first and second) or all(first[name] == second[name] for name in ("sampled", "argmax")):
            return np.nan
        return float(abs(second["gap"] - signed_gaps(first, second)))

    def _shard(self, rank: int) -> tuple[int, int, int]:
        header = self.headers[rank]
        return header.coords.pp, header.coords.tp, len(header.checkpoints)
