"""The bounds for one comparison. A run's caveat lifts them, but only where it can explain a split."""

from dataclasses import replace

import numpy as np

from ....tap.noise import Noise, rounding_dtype
from ....tap.record import Checkpoint, Header
from ..order import Order
from . import origin
from .comparison import Comparison
from .pasts import Pasts

_MAY_FOLLOW_A_CHOICE = ("idx", "mlp", "moe", "resid")


class Bounds:
    def __init__(self, header: Header, order: Order, pasts: Pasts) -> None:
        self._header, self._dense, self._pasts = header, replace(header, moe=False), pasts
        self._routes = [place for place, each in enumerate(order.checkpoints) if each.name.endswith(".moe.route")]
        if any(spot.what.endswith(("moe", "moe.route")) for spot in header.uncovered):
            self._routes = []
        self._plain = Noise.of(replace(self._dense, quantized=False))
        self._before_routers = np.logical_and.accumulate([_precedes_routers(each) for each in order.checkpoints])
        # Tiny as they are, float32's errors can tip the fp8 values by which an indexer chooses.
        indexed = any(".idx." in each.name for each in order.checkpoints)
        self._ties_are_rare = rounding_dtype(header) == "float32" and not indexed

    def judge(self, pair: Comparison) -> tuple[int | None, Noise]:
        """The checkpoint at which the twins leave the noise, if they do, and the bounds that say so."""
        weights = pair.second.batch.lead.weights
        noise = Noise.of(self._header, weights)
        if pair.repeats:
            noise = replace(noise, onset=max(noise.tight, self._plain.onset))
        place = origin.culprit(pair, noise)
        if place is None and pair.lockstep and self._pasts.has_states:
            place = origin.culprit(pair, noise, apart=self._pasts.without_state_rounding(pair.apart))
        if place is not None or not self._header.moe:
            return place, noise
        dense = Noise.of(self._dense, weights)
        side_by_side = pair.first.batch is pair.second.batch
        if self._ties_are_rare and side_by_side and not dense.caveat:
            return origin.culprit(pair, dense, ties=False), dense
        early = dense.culprit(np.where(self._before_routers, pair.apart, np.nan), lockstep=False)
        if early is not None:
            return early, dense
        if self._routes and not np.isnan(pair.apart[self._routes]).any() and self._pasts.were_close(pair):
            # Up to this row's first flipped route, the model is as good as dense.
            loose = replace(dense, tight=dense.gross, onset=dense.gross)
            if (place := origin.culprit(pair, loose)) is not None:
                return place, loose
        return None, noise


def _precedes_routers(checkpoint: Checkpoint) -> bool:
    """The first layer's mixer sees only embeddings, so no row's route can have changed it."""
    if checkpoint.layer is None:
        return checkpoint.name == "embed"
    part = checkpoint.name.partition(".")[2]
    return checkpoint.layer == 0 and not checkpoint.discrete and not part.startswith(_MAY_FOLLOW_A_CHOICE)
