"""Joins the ranks' fingerprints into those of the unsharded model, so that any two layouts compare."""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from tapreport.tap.format.fingerprints import CELL, LARGEST, Cells
from tapreport.tap.format.records import LOCAL, Header

from .checkpoints import CheckpointOrder


def joined(shards: Cells) -> Cells:
    """[shards, ...] as one. It is taken only if they all are."""
    if len(shards) == 1:
        return np.asarray(shards[0])
    whole = np.empty(shards.shape[1:], CELL)
    whole["hash"] = shards["hash"].sum(0) * shards["hash"].all(0)
    whole["nonfinite"], whole["parts"], whole["peak"] = shards["nonfinite"].sum(0), 1, shards["peak"].max(0)
    with np.errstate(all="ignore"):
        whole["norm"] = np.hypot.reduce(shards["norm"], 0).clip(max=LARGEST)
        whole["sums"] = shards["sums"].sum(0).clip(-LARGEST, LARGEST)
    return whole


class ShardMap:
    """Which ranks hold which shard of each checkpoint."""

    def __init__(self, headers: dict[int, Header]) -> None:
        self.headers, self.checkpoints = headers, CheckpointOrder(headers).checkpoints
        self.indices = {checkpoint.name: at for at, checkpoint in enumerate(self.checkpoints)}
        self.shard_owners = cache(self._shard_owners)
        self._groups = cache(self._group)

    def _shard_owners(self, ranks: tuple[int, ...], view: int) -> dict[int, list[tuple[int, int]]]:
        """For each checkpoint that `ranks` hold all of, the rank and column of each shard, in order.

        Where several ranks hold a shard, it comes from the one whose TP coordinate is `view`.
        """
        shards: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
        needed = {}
        for rank in sorted(ranks, key=lambda rank: self.headers[rank].coords.tp != view):
            header = self.headers[rank]
            for column, checkpoint in enumerate(header.checkpoints):
                checkpoint_index, local = self.indices[checkpoint.name], checkpoint.layout == LOCAL
                shards[checkpoint_index].setdefault(header.coords.tp if local else checkpoint.shard, (rank, column))
                needed[checkpoint_index] = header.sizes.tp if local else checkpoint.shards
        return {at: [own[n] for n in sorted(own)] for at, own in shards.items() if len(own) == needed[at]}

    def whole(self, own: dict[int, Cells], view: int) -> Cells:
        """[rows, all checkpoints], from each rank's own cells."""
        if len(self.headers) == 1 and len(self.shard_owners(tuple(own), view)) == len(self.checkpoints):
            return next(iter(own.values()))
        result = np.zeros((len(next(iter(own.values()))), len(self.checkpoints)), CELL)
        for (local, ranks), (indices, columns) in self._groups(tuple(own), view).items():
            shards = np.stack([own[rank][:, at] for rank, at in zip(ranks, columns, strict=True)])
            cells = joined(shards)
            if local and len(ranks) > 1:  # a model that defers its all-reduce still has replicated norms
                cells["parts"] = len(ranks)
                cells = np.where((shards["hash"] == shards["hash"][0]).all(0), shards[0], cells)
            result[:, indices] = cells
        return result

    def _group(self, ranks: tuple[int, ...], view: int) -> dict[tuple[bool, tuple[int, ...]], tuple[Any, Any]]:
        """Checkpoints that the same ranks hold are joined together: their places, and their columns on each."""
        groups = defaultdict(list)
        for checkpoint_index, shards in self.shard_owners(ranks, view).items():
            shard_owners, columns = zip(*shards, strict=True)
            groups[self.checkpoints[checkpoint_index].layout == LOCAL, shard_owners].append(
                (checkpoint_index, *columns)
            )
        return {key: (np.array(table)[:, 0], np.array(table)[:, 1:].T) for key, table in groups.items()}
