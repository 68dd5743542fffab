"""How far apart paired rows are."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...tap.record import Flags
from .align import Alignment
from .cells import Cells

Matrix = NDArray[np.float32]  # [pairs, checkpoints]
SPIKY = 0.6
_STRAIGHT = 0.25  # of the change in length
_CELLS_AT_ONCE = 1 << 17
_MOST_APART = 100  # what a row of zeros is from any other


@dataclass(frozen=True)
class Distances:
    # Relative to the smaller norm. 0 is identical bits, NaN not compared, and infinity non-finite on one side.
    apart: Matrix
    growth: Matrix  # the logarithm of the bad norm over the good one
    peak: Matrix  # the good row's largest magnitude
    spiky: Flags  # whether that one element is most of the row
    stretched: Flags  # whether the bad row keeps its direction, and only its length is off
    exact: Flags  # whether dumps gave the figures

    @classmethod
    def unknown(cls, shape: tuple[int, int]) -> Self:
        apart, growth, peak = np.zeros((3, *shape), np.float32)
        apart.fill(np.nan)
        return cls(apart, growth, peak, *np.zeros((3, *shape), bool))

    @classmethod
    def of(cls, pairs: Alignment) -> Self:
        """Estimated from the sketches."""
        shape = len(pairs.rows), len(pairs.checkpoints)
        result = cls.unknown(shape)
        size = max(1, _CELLS_AT_ONCE // max(1, shape[1]))
        for start in range(0, shape[0] if shape[1] else 0, size):
            chunk = slice(start, start + size)
            good, bad = pairs.cells(chunk)
            result.apart[chunk], result.growth[chunk] = between(good, bad)
            result.stretched[chunk] = _turn(good, bad) < _STRAIGHT * np.abs(result.growth[chunk])
            result.peak[chunk], result.spiky[chunk] = good["peak"], good["peak"] > SPIKY * good["norm"]
        discrete = [checkpoint.discrete for checkpoint in pairs.checkpoints]
        result.apart[:, discrete], result.growth[:, discrete] = np.sign(result.apart[:, discrete]), 0
        return result

    def without(self, places: list[int]) -> Self:
        apart = self.apart.copy()
        apart[:, places] = np.nan
        return replace(self, apart=apart)


def between(good: Cells, bad: Cells) -> tuple[NDArray[Any], NDArray[Any]]:
    """`apart` and `growth`, for cells of any shape."""
    error = np.sqrt(np.square(bad["sums"].astype(np.float64) - good["sums"]).mean(-1))
    apart, growth = relative(error, good["norm"].astype(np.float64), bad["norm"].astype(np.float64))
    apart = np.where(good["hash"] == bad["hash"], 0, apart.clip(min=1e-12))
    apart = np.where(good["nonfinite"] != bad["nonfinite"], np.inf, apart)
    apart[(good["hash"] == 0) | (bad["hash"] == 0) | (good["parts"] != bad["parts"])] = np.nan
    return apart, np.where(np.isfinite(apart), growth, 0)


def _turn(good: Cells, bad: Cells) -> NDArray[Any]:
    """The distance that is left once both rows have a norm of 1."""
    with np.errstate(all="ignore"):
        a, b = (cells["sums"] / cells["norm"][..., None] for cells in (good, bad))
        return np.asarray(np.sqrt(np.square(b - a).mean(-1)))


def relative(error: Any, good_norm: Any, bad_norm: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """`apart` and `growth`, from the norms of two rows and of their difference."""
    least = np.maximum(np.maximum(good_norm, bad_norm) / _MOST_APART, 1e-30)
    good, bad = np.maximum(good_norm, least), np.maximum(bad_norm, least)
    return np.maximum(error, np.abs(bad_norm - good_norm)) / np.minimum(good, bad), np.log(bad / good)
