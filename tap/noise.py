"""How far apart two healthy computations of one row may be. docs/noise.md has the calibration."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from .prints import Floats
from .record import Header


@dataclass(frozen=True)
class Noise:
    """Bounds on `prints.distances`."""

    tight: float  # at the first checkpoint that differs, when all that came before was identical
    gross: float  # anywhere, after rounding has had layers and tokens to grow in
    caveat: str | None = None  # why nothing finite counts as gross

    @classmethod
    def of(cls, header: Header, weight_updates: int = 0) -> Self:
        # GPU kernels multiply float32 as TF32, which has float16's mantissa.
        dtype = "float16" if header.dtype == "float32" and header.device != "cpu" else header.dtype
        tight, gross = _BOUNDS.get(dtype, _BOUNDS["bfloat16"])
        if header.quantized:
            return cls(_FP8_EPSILON, math.inf, "the model or its cache is quantised")
        if header.moe:
            return cls(tight, math.inf, "rounding can flip an MoE route")
        if weight_updates:
            return cls(tight, math.inf, "cached pages may come from older weights")
        return cls(tight, gross)

    def culprit(self, apart: Floats, lockstep: bool) -> int | None:
        """The checkpoint at which two rows leave the noise, if they do.

        `lockstep` says that the rows were computed side by side from identical histories.
        """
        apart = np.nan_to_num(apart, nan=0.0, posinf=np.inf)
        first = int((apart > 0).argmax())
        if lockstep and apart[first] > self.tight:
            return first
        beyond = (apart > self.gross) | np.isinf(apart)
        if not beyond.any():
            return None
        last = int(beyond.argmax())
        if np.isinf(apart[last]):
            return last
        # A fault can grow for a few layers before it is gross. It entered at the largest jump.
        floor = np.maximum.accumulate(np.concatenate([[self.tight], apart[:last]]))
        return int((apart[: last + 1] / floor).argmax())


_FP8_EPSILON = 0.125
_BOUNDS = {"float32": (0.001, 0.005), "float16": (0.004, 0.15), "bfloat16": (0.03, 0.8)}
