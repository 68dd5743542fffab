"""How far apart paired rows are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.analyze.reader.unshard import MergedFingerprints
from tapreport.tap.noise.distance import SPIKY, Distances, relative

from .align import Alignment

_STRAIGHT = 0.25  # of the change in length
_CELLS_AT_ONCE = 1 << 17


def estimate_distances(pairs: Alignment) -> Distances:
    """Estimated from the sketches."""
    shape = len(pairs.rows), len(pairs.checkpoints)
    result = Distances.unknown(shape)
    size = max(1, _CELLS_AT_ONCE // max(1, shape[1]))
    for start in range(0, shape[0] if shape[1] else 0, size):
        chunk = slice(start, start + size)
        good, bad = pairs.cells(chunk)
        result.distance[chunk], result.growth[chunk] = between(good, bad)
        result.stretched[chunk] = _turn(good, bad) < _STRAIGHT * np.abs(result.growth[chunk])
        result.peak[chunk], result.spiky[chunk] = good["peak"], good["peak"] > SPIKY * good["norm"]
    discrete = [checkpoint.discrete for checkpoint in pairs.checkpoints]
    result.distance[:, discrete], result.growth[:, discrete] = np.sign(result.distance[:, discrete]), 0
    return result


def between(good: MergedFingerprints, bad: MergedFingerprints) -> tuple[NDArray[Any], NDArray[Any]]:
    """`distance` and `growth`, for cells of any shape."""
    error = np.sqrt(np.square(bad["sums"].astype(np.float64) - good["sums"]).mean(-1))
    distance, growth = relative(error, good["norm"].astype(np.float64), bad["norm"].astype(np.float64))
    distance = np.where(good["hash"] == bad["hash"], 0, distance.clip(min=1e-12))
    distance = np.where(good["nonfinite"] != bad["nonfinite"], np.inf, distance)
    distance[(good["hash"] == 0) | (bad["hash"] == 0) | (good["parts"] != bad["parts"])] = np.nan
    return distance, np.where(np.isfinite(distance), growth, 0)


def _turn(good: MergedFingerprints, bad: MergedFingerprints) -> NDArray[Any]:
    """The distance that is left once both rows have a norm of 1."""
    with np.errstate(all="ignore"):
        a, b = (cells["sums"] / cells["norm"][..., None] for cells in (good, bad))
        return np.asarray(np.sqrt(np.square(b - a).mean(-1)))
