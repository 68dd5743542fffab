"""How far apart two rows are, relative to their size."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.fingerprints import Fingerprints
from tapreport.tap.format.types import Flags, Floats, Matrix

SPIKY = 0.6  # of a row's norm, for its largest element
_LARGEST_DISTANCE = 100  # what a row of zeros is from any other


def distances(a: Fingerprints, row_a: int, b: Fingerprints, row_b: int) -> Floats:
    """How far two rows are apart at each checkpoint, relative to the smaller norm.

    0 means identical bits and nothing else. NaN means that one side has no fingerprint, and
    infinity that the two hold different numbers of non-finite values.
    """
    hash_a, hash_b = a.hashes[row_a], b.hashes[row_b]
    result = np.zeros(len(hash_a))
    if (differs := hash_a != hash_b).any():
        norm_a, norm_b = a.norms(row_a), b.norms(row_b)
        estimate = np.sqrt(np.square(a.sums(row_a) - b.sums(row_b)).mean(-1))
        scale = np.maximum(np.minimum(norm_a, norm_b), np.maximum(norm_a, norm_b) / 100).clip(min=1e-30)
        relative = np.maximum(estimate, np.abs(norm_a - norm_b)) / scale
        result[differs] = relative[differs].clip(min=1e-12)
        result[a.nonfinite[row_a] != b.nonfinite[row_b]] = np.inf
    result[(hash_a == 0) | (hash_b == 0)] = np.nan
    return result


@dataclass(frozen=True)
class Distances:
    """For many pairs of rows, each a good one and a bad one."""

    # Relative to the smaller norm. 0 is identical bits, NaN not compared, and infinity non-finite on one side.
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

    def without(self, indices: list[int]) -> Self:
        distance = self.distance.copy()
        distance[:, indices] = np.nan
        return replace(self, distance=distance)


def relative(error: Any, good_norm: Any, bad_norm: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """`distance` and `growth`, from the norms of two rows and of their difference."""
    least = np.maximum(np.maximum(good_norm, bad_norm) / _LARGEST_DISTANCE, 1e-30)
    good, bad = np.maximum(good_norm, least), np.maximum(bad_norm, least)
    return np.maximum(error, np.abs(bad_norm - good_norm)) / np.minimum(good, bad), np.log(bad / good)
