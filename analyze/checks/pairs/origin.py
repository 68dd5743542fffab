"""The checkpoint at which twins leave the noise."""

from collections.abc import Sequence

import numpy as np

from ....tap.noise import Noise
from ....tap.prints import Floats
from .comparison import Comparison


def culprit(pair: Comparison, noise: Noise, *, ties: bool = True, apart: Floats | None = None) -> int | None:
    """Ids, such as a route, have no distance. After rounding they may flip at a near tie, which excuses the rest."""
    apart = pair.apart if apart is None else apart
    differs = apart > 0
    flipped = next((int(place) for place in np.flatnonzero(differs) if pair.order.checkpoints[place].discrete), None)
    if flipped is None:
        return noise.culprit(apart, pair.lockstep)
    if (pair.lockstep or pair.repeats) and not differs[:flipped].any():
        return flipped
    if ties:
        excused = (np.arange(len(differs)) >= flipped) & ~np.isinf(apart)
        return noise.culprit(np.where(excused, np.nan, apart), pair.lockstep)
    before = noise.culprit(np.where(np.arange(len(differs)) < flipped, apart, np.nan), pair.lockstep)
    return flipped if before is None else before


def earliest(pair: Comparison, place: int, others: Sequence[Comparison], noise: Noise) -> tuple[Comparison, int]:
    """Looks for the split at the checkpoints that its row lacks, in the same twins' other rows.

    A recurrent state is taken only at a chunk's last row, after the rows that its fault has spoilt.
    """
    unseen = np.flatnonzero(np.isnan(pair.apart[:place]))
    twins = {pair.first.req, pair.second.req}
    for other in others if len(unseen) else ():
        if {other.first.req, other.second.req} == twins:
            beyond = unseen[(other.apart[unseen] > noise.tight) & (unseen < place)]
            if len(beyond):
                pair, place = other, int(beyond[0])
    return pair, place
