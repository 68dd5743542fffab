"""How far apart paired rows are."""

import numpy as np

from tapreport.tap.format.types import Floats
from tapreport.tap.noise.distance import Distances, usual_norms

from .align import Alignment

_CELLS_AT_ONCE = 1 << 17


def estimate_distances(pairs: Alignment) -> Distances:
    """Estimated from the sketches."""
    shape = len(pairs.rows), len(pairs.checkpoints)
    result, usual = Distances.unknown(shape), good_norms(pairs)
    discrete, size = np.array([each.discrete for each in pairs.checkpoints], bool), _rows_at_once(pairs)
    for start in range(0, shape[0] if shape[1] else 0, size):
        chunk = slice(start, start + size)
        result.put(chunk, Distances.between(*pairs.cells(chunk), usual, discrete))
    return result


def good_norms(pairs: Alignment) -> Floats:
    """The good run's usual norm at each checkpoint."""
    total = len(pairs.good.all_rows)
    sample = pairs.good.part(np.arange(0, total, -(-total // _rows_at_once(pairs)) or 1))
    return usual_norms(sample.cells(np.arange(len(sample.numbers)), [each.name for each in pairs.checkpoints]))


def _rows_at_once(pairs: Alignment) -> int:
    return max(1, _CELLS_AT_ONCE // max(1, len(pairs.checkpoints)))
