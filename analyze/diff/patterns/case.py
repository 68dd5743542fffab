"""Some rows of one checkpoint, as they should be and as they are."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.types import Flags, Floats, Ints
from tapreport.tap.noise import limits


@dataclass(frozen=True)
class Pattern:
    name: str
    sentence: str
    facts: dict[str, Any] = field(default_factory=dict)
    needs_dumps: bool = False  # to say more


@dataclass(frozen=True)
class Side:
    values: Floats  # [rows, width]: the vectors, or sketches, which are linear in them and about as long
    norms: Floats
    peaks: Floats
    nonfinite: Ints
    shards: Floats | None = None  # [rows, shards, width]

    @classmethod
    def of(cls, vectors: Floats, masked: bool = False, shards: int = 1) -> Self:
        nonfinite = ~np.isfinite(vectors) & ~(np.isneginf(vectors) & masked)
        values = np.nan_to_num(vectors, nan=0, posinf=0, neginf=0)
        split = values.reshape(len(values), shards, -1) if shards > 1 and not values.shape[1] % shards else None
        return cls(values, length(values), np.abs(values).max(1), nonfinite.sum(1), split)


@dataclass(frozen=True)
class Others:
    """Rows with other prefixes, which a wrong row may have been taken from."""

    values: Floats
    where: Callable[[int], tuple[str, int]]  # a row's request and position


@dataclass(frozen=True)
class Case:
    checkpoint: Checkpoint
    good: Side
    bad: Side
    noise: Floats  # each row's floor
    exact: bool  # whether the values are vectors
    tp: int = 1
    others: Others | None = None

    @cached_property
    def distance(self) -> Floats:
        return self.left_by(self.good.values)

    def left_by(self, model: Floats) -> Floats:
        """How much of each bad row `model` does not account for."""
        return np.asarray(length(self.bad.values - model) / self.bad.norms.clip(min=1e-30))

    def fits(self, left: Floats, strictness: Floats | float = 1.0) -> bool:
        """What is left must be rounding, and far less than the difference."""
        return mostly(
            left
            <= np.minimum(limits.PATTERN_TOLERANCE * self.noise, limits.PATTERN_LEAVES * self.distance * strictness)
        )


def length(values: Floats) -> Floats:
    return np.asarray(np.linalg.norm(values, axis=-1))


def mostly(holds: Flags) -> bool:
    return bool(holds.mean() >= 0.75)
