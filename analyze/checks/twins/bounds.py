"""The bounds for one comparison. A run's caveat lifts them, but only where it can explain a split."""

from dataclasses import replace

import numpy as np

from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.tap.format import roles
from tapreport.tap.format.records import Checkpoint, Header, has_role
from tapreport.tap.noise.bounds import Noise, rounding_dtype

from . import origin
from .history import TwinHistory
from .pair import TwinPair


class TwinBounds:
    def __init__(self, header: Header, order: CheckpointOrder, history: TwinHistory) -> None:
        self._header, self._dense, self._history = header, replace(header, moe=False), history
        self._routes = np.flatnonzero(has_role(order.checkpoints, roles.ROUTE)).tolist()
        if any(spot.role == roles.ROUTE for spot in header.uncovered):
            self._routes = []
        self._plain = Noise.of(replace(self._dense, quantized=False))
        self._before_routers = np.logical_and.accumulate([_precedes_routers(each) for each in order.checkpoints])
        # Tiny as they are, float32's errors can tip the fp8 values by which an indexer chooses.
        indexed = any(each.block == roles.INDEXER for each in order.checkpoints)
        self._ties_are_rare = rounding_dtype(header) == "float32" and not indexed

    def judge(self, pair: TwinPair) -> tuple[int | None, Noise]:
        """The checkpoint at which the twins exceed the noise, if they do, and the bounds that say so."""
        weights = pair.second.batch.first_rank.weight_version
        noise = Noise.of(self._header, weights)
        if pair.repeats:
            noise = replace(noise, onset=max(noise.tight, self._plain.onset))
        checkpoint_index = origin.first_divergent(pair, noise)
        if checkpoint_index is None and pair.lockstep and self._history.has_states:
            checkpoint_index = origin.first_divergent(
                pair, noise, distance=self._history.without_state_rounding(pair.distance)
            )
        if checkpoint_index is not None or not self._header.moe:
            return checkpoint_index, noise
        dense = Noise.of(self._dense, weights)
        side_by_side = pair.first.batch is pair.second.batch
        if self._ties_are_rare and side_by_side and not dense.caveat:
            return origin.first_divergent(pair, dense, ties=False), dense
        early = dense.first_divergent(np.where(self._before_routers, pair.distance, np.nan), lockstep=False)
        if early is not None:
            return early, dense
        if self._routes and not np.isnan(pair.distance[self._routes]).any() and self._history.were_close(pair):
            # Up to this row's first flipped route, the model is as good as dense.
            loose = replace(dense, tight=dense.gross, onset=dense.gross)
            if (checkpoint_index := origin.first_divergent(pair, loose)) is not None:
                return checkpoint_index, loose
        return None, noise


def _precedes_routers(checkpoint: Checkpoint) -> bool:
    """The first layer's mixer sees only embeddings, so no row's route can have changed it."""
    if checkpoint.layer is None:
        return checkpoint.role == roles.EMBED
    return (
        checkpoint.layer == 0
        and not checkpoint.discrete
        and checkpoint.block is None
        and checkpoint.role != roles.RESIDUAL
    )
