"""The checkpoint at which twins exceed the noise."""

from collections.abc import Sequence

import numpy as np

from tapreport.tap.format.types import Floats
from tapreport.tap.noise.bounds import Noise

from .pair import TwinPair


def first_divergent(pair: TwinPair, noise: Noise, *, ties: bool = True, distance: Floats | None = None) -> int | None:
    """Ids, such as a route, have no distance. After rounding they may flip at a near tie, which excuses the rest."""
    distance = pair.distance if distance is None else distance
    differs = distance > 0
    flipped = next((int(at) for at in np.flatnonzero(differs) if pair.order.checkpoints[at].discrete), None)
    if flipped is None:
        return noise.first_divergent(distance, pair.lockstep)
    if (pair.lockstep or pair.repeats) and not differs[:flipped].any():
        return flipped
    if ties:
        excused = (np.arange(len(differs)) >= flipped) & ~np.isinf(distance)
        return noise.first_divergent(np.where(excused, np.nan, distance), pair.lockstep)
    before = noise.first_divergent(np.where(np.arange(len(differs)) < flipped, distance, np.nan), pair.lockstep)
    return flipped if before is None else before


def earliest(pair: TwinPair, checkpoint_index: int, others: Sequence[TwinPair], noise: Noise) -> tuple[TwinPair, int]:
    """Looks for the split at the checkpoints that its row lacks, in the same twins' other rows.

    A recurrent state is taken only at a chunk's last row, after the rows that its fault has affected.
    """
    unseen = np.flatnonzero(np.isnan(pair.distance[:checkpoint_index]))
    twins = {pair.first.req, pair.second.req}
    for other in others if len(unseen) else ():
        if {other.first.req, other.second.req} == twins:
            beyond = unseen[(other.distance[unseen] > noise.tight) & (unseen < checkpoint_index)]
            if len(beyond):
                pair, checkpoint_index = other, int(beyond[0])
    return pair, checkpoint_index
