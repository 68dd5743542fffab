"""How far apart two rows are, relative to their size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.fingerprints import Cells
from tapreport.tap.format.types import Flags, Matrix

from . import limits


@dataclass(frozen=True)
class Distances:
    """For pairs of rows, each a good one and a bad one: [pairs, checkpoints]."""

    # 0 is identical bits and nothing else, NaN is not compared, and infinity is non-finite on one side.
    distance: Matrix
    growth: Matrix  # the logarithm of the bad norm over the good one
    peak: Matrix  # the good row's largest magnitude
    spiky: Flags  # whether that one element is most of the row
    stretched: Flags  # whether the bad row keeps its direction, and only its length is off
    exact: Flags  # whether dumps gave the figures

    @classmethod
    def unknown(cls, shape: tuple[int, int]) -> Self:
        distance, growth, peak = np.zeros((3, *shape), np.float32)
        distance.fill(np.nan)
        return cls(distance, growth, peak, *np.zeros((3, *shape), bool))

    @classmethod
    def between(cls, good: Cells, bad: Cells, usual: NDArray[Any] | None, discrete: Flags) -> Self:
        """Estimated from the sketches. `usual` is as in `relative`, and `discrete` marks the checkpoints with ids."""
        norms = good["norm"].astype(np.float64), bad["norm"].astype(np.float64)
        distance, growth = relative(_length(bad["sums"].astype(np.float64) - good["sums"]), *norms, usual)
        distance = np.where(good["hash"] == bad["hash"], 0, np.where(discrete, 1, distance.clip(min=1e-12)))
        distance[good["nonfinite"] != bad["nonfinite"]] = np.inf
        distance[(good["hash"] == 0) | (bad["hash"] == 0) | (good["parts"] != bad["parts"])] = np.nan
        growth = np.where(np.isfinite(distance) & ~discrete, growth, 0)
        with np.errstate(all="ignore"):
            turn = np.nan_to_num(
                _length(bad["sums"] / norms[1][..., None] - good["sums"] / norms[0][..., None]), posinf=0
            )
        spiky, stretched = good["peak"] > limits.SPIKY * good["norm"], turn < limits.STRAIGHT * np.abs(growth)
        figures = distance.astype(np.float32), growth.astype(np.float32), good["peak"]
        return cls(*figures, spiky, stretched, np.zeros_like(spiky))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, pairs: Any) -> Self:
        return type(self)(*(array[pairs].copy() for array in vars(self).values()))

    def put(self, pairs: Any, other: Self) -> None:
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine[pairs] = theirs

    def widen(self, where: Any, other: Self) -> None:
        """Takes over `other`'s figures for the cells at `where`, if they are further apart or the first there."""
        wider = ~(self.distance[where] >= other.distance) & ~np.isnan(other.distance)
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine[where] = np.where(wider, theirs, mine[where])

    def without(self, indices: list[int]) -> Self:
        distance = self.distance.copy()
        distance[:, indices] = np.nan
        return replace(self, distance=distance)


def usual_norms(cells: Cells) -> NDArray[Any]:
    """For each checkpoint, the median norm of the rows that have it. 0 if none does."""
    norms = np.sort(np.where(cells["hash"] != 0, cells["norm"], np.inf), 0)
    counts = np.count_nonzero(cells["hash"], axis=0)
    middle = np.take_along_axis(norms, (counts // 2)[None], 0)[0] if len(norms) else 0
    return np.asarray(np.where(counts > 0, middle, 0), np.float64)


def relative(error: Any, good_norm: Any, bad_norm: Any, usual: Any = None) -> tuple[NDArray[Any], NDArray[Any]]:
    """`distance` and `growth`, from the norms of two rows and of their difference.

    It is relative to whichever row has the more `usual` norm, by default the good one. So a row of zeros is 100% from
    a normal one, and two rows near zero are not far apart.
    """
    usual = good_norm if usual is None else usual
    low, high = np.minimum(good_norm, bad_norm), np.maximum(good_norm, bad_norm)
    size = np.maximum(np.where(usual * usual > low * high, high, low), usual * limits.NEAR_ZERO)
    least = np.maximum(high / limits.LARGEST_DISTANCE, 1e-30)
    size = np.where(size < least, np.maximum(high, least), size)
    return np.maximum(error, high - low) / size, np.log(np.maximum(bad_norm, least) / np.maximum(good_norm, least))


def _length(sums: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.sqrt(np.square(sums).mean(-1)))
