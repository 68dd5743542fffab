"""How far apart two healthy computations of one row may be. docs/noise.md has the calibration."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tapreport.tap.format.records import Header
from tapreport.tap.format.types import Floats

# (tight, onset, gross), finest dtype first.
_BOUNDS = {"float32": (0.0005, 0.002, 0.005), "float16": (0.004, 0.03, 0.15), "bfloat16": (0.03, 0.25, 0.8)}
FLOAT32_TIGHT = _BOUNDS["float32"][0]
_FP8_EPSILON = 0.125
_FLIPPED_ROUTE = 0.25
_SUDDEN = 15  # times the largest distance before
_CANCELLED = 3  # the same


def coarsest(*runs: tuple[str, object, str]) -> str:
    """The dtype whose rounding counts, given each run's dtype, cache dtype and device."""
    # GPU kernels multiply float32 as TF32, which has float16's mantissa.
    dtypes = [
        name
        for dtype, cache, device in runs
        for name in (dtype if dtype in _BOUNDS else "bfloat16", cache, None if device == "cpu" else "float16")
    ]
    return next(name for name in reversed(_BOUNDS) if name in dtypes)


def rounding_dtype(*headers: Header) -> str:
    return coarsest(*((each.dtype, each.engine.get("cache_dtype"), each.device) for each in headers))


@dataclass(frozen=True)
class Noise:
    """Bounds on `fingerprints.distances`. Rounding starts small and grows, so the first difference is held tighter."""

    tight: float  # at the first checkpoint that differs, for rows in lockstep
    onset: float  # at the first checkpoint that differs, for any other rows
    gross: float  # at any checkpoint
    caveat: str | None = None  # why rows that are not in lockstep have no finite bound

    @classmethod
    def of(cls, header: Header, weight_updates: int = 0) -> Self:
        dtype = rounding_dtype(header)
        noise = cls(*_BOUNDS[dtype])
        if header.level != "deep" and any(spot.layer is not None for spot in header.uncovered):
            # Rounding grows unseen in layers that have no checkpoint, so it is no longer small where it first shows.
            noise = cls(noise.onset, noise.gross, noise.gross)
        if header.moe and header.level != "deep" and dtype != "float32":
            # Rounding and the flip that it causes can both lie between two checkpoints.
            noise = replace(noise, tight=max(noise.tight, _FLIPPED_ROUTE))
        if header.quantized:
            return cls(max(noise.tight, _FP8_EPSILON), math.inf, math.inf, "the model or its cache is quantized")
        if header.moe:
            return cls(noise.tight, math.inf, math.inf, "rounding can flip an MoE route")
        if weight_updates:
            return cls(noise.tight, math.inf, math.inf, "cached blocks may come from older weights")
        return noise

    def first_bound(self, lockstep: bool) -> float:
        return self.tight if lockstep else self.onset

    def first_divergent(self, distance: Floats, lockstep: bool) -> int | None:
        """The checkpoint at which two rows exceed the noise, if they do.

        `lockstep` says that the rows were computed side by side from identical histories.
        """
        distance = np.nan_to_num(distance, nan=0.0, posinf=np.inf)
        first = int((distance > 0).argmax())
        if distance[first] > self.first_bound(lockstep):
            return first
        beyond = np.flatnonzero((distance > self.gross) | np.isinf(distance)).tolist()
        last = next((at for at in beyond if self._is_no_spike(distance, at)), None)
        if last is None or np.isinf(distance[last]):
            return last
        # A fault can grow for a few layers before it is gross. It entered at the largest jump.
        floor = np.maximum.accumulate(np.concatenate([[self.onset], distance[:last]]))
        return int((distance[: last + 1] / floor).argmax())

    def _is_no_spike(self, distance: Floats, checkpoint_index: int) -> bool:
        """Where a massive activation forms or cancels, rounding builds up to any size and then dies down."""
        later = distance[checkpoint_index:][distance[checkpoint_index:] > 0]
        before = distance[:checkpoint_index].max(initial=0)
        # The last one has nothing to die down in. GPT-2's logits share an offset, which cancels in some rows.
        cancels = checkpoint_index == len(distance) - 1 and distance[checkpoint_index] > _CANCELLED * before
        return bool(
            distance[checkpoint_index] >= _SUDDEN * before or (np.median(later) > self.gross / 3 and not cancels)
        )
