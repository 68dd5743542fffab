"""Joins the ranks' fingerprints into those of the unsharded model, so that any two layouts compare."""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...tap.prints import SUMS, UNITS_PER_NORM
from ...tap.record import LOCAL, Header, Step
from ..checks.order import Order

# One row at one checkpoint. A hash of 0 is not taken. `parts` is above 1 where each rank holds a part that is no
# slice of the whole, such as a partial sum, and which compares only with as many parts.
CELL = np.dtype(
    [("hash", "<u8"), ("nonfinite", "<u4"), ("parts", "<u4"), ("norm", "<f4"), ("peak", "<f4"), ("sums", "<f4", SUMS)]
)
Cells = NDArray[Any]
_LARGEST = float(np.finfo(np.float32).max)


def cells_of(step: Step) -> Cells:
    """One rank's own, [rows, its checkpoints]."""
    prints = step.prints
    cells, norms = np.empty(prints.hashes.shape, CELL), prints.sketches["norm"]
    cells["hash"], cells["nonfinite"], cells["parts"], cells["norm"] = prints.hashes, prints.nonfinite, 1, norms
    with np.errstate(all="ignore"):
        cells["peak"] = prints.sketches["peak"] * norms
        cells["sums"] = (prints.sketches["sums"] * (norms / UNITS_PER_NORM)[..., None]).clip(-_LARGEST, _LARGEST)
    return cells


def joined(pieces: Cells) -> Cells:
    """[pieces, ...] as one. It is taken only if they all are."""
    if len(pieces) == 1:
        return np.asarray(pieces[0])
    whole = np.empty(pieces.shape[1:], CELL)
    whole["hash"] = pieces["hash"].sum(0) * pieces["hash"].all(0)
    whole["nonfinite"], whole["parts"], whole["peak"] = pieces["nonfinite"].sum(0), 1, pieces["peak"].max(0)
    with np.errstate(all="ignore"):
        whole["norm"] = np.hypot.reduce(pieces["norm"], 0).clip(max=_LARGEST)
        whole["sums"] = pieces["sums"].sum(0).clip(-_LARGEST, _LARGEST)
    return whole


class Layout:
    """Which ranks hold which piece of each checkpoint."""

    def __init__(self, headers: dict[int, Header]) -> None:
        self.headers, self.checkpoints = headers, Order(headers).checkpoints
        self.places = {checkpoint.name: place for place, checkpoint in enumerate(self.checkpoints)}
        self.holders = cache(self._holders)
        self._groups = cache(self._group)

    def _holders(self, ranks: tuple[int, ...], view: int) -> dict[int, list[tuple[int, int]]]:
        """For each checkpoint that `ranks` hold all of, the rank and column of each piece, in order.

        Where several ranks hold a piece, it comes from the one whose TP coordinate is `view`.
        """
        pieces: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
        needed = {}
        for rank in sorted(ranks, key=lambda rank: self.headers[rank].coords.tp != view):
            header = self.headers[rank]
            for column, checkpoint in enumerate(header.checkpoints):
                place, local = self.places[checkpoint.name], checkpoint.layout == LOCAL
                pieces[place].setdefault(header.coords.tp if local else checkpoint.shard, (rank, column))
                needed[place] = header.sizes.tp if local else checkpoint.shards
        return {at: [own[n] for n in sorted(own)] for at, own in pieces.items() if len(own) == needed[at]}

    def whole(self, own: dict[int, Cells], view: int) -> Cells:
        """[rows, all checkpoints], from each rank's own cells."""
        result = np.zeros((len(next(iter(own.values()))), len(self.checkpoints)), CELL)
        for (local, ranks), (places, columns) in self._groups(tuple(own), view).items():
            pieces = np.stack([own[rank][:, at] for rank, at in zip(ranks, columns, strict=True)])
            cells = joined(pieces)
            if local and len(ranks) > 1:  # a model that defers its all-reduce still has replicated norms
                cells["parts"] = len(ranks)
                cells = np.where((pieces["hash"] == pieces["hash"][0]).all(0), pieces[0], cells)
            result[:, places] = cells
        return result

    def _group(self, ranks: tuple[int, ...], view: int) -> dict[tuple[bool, tuple[int, ...]], tuple[Any, Any]]:
        """Checkpoints that the same ranks hold are joined together: their places, and their columns on each."""
        groups = defaultdict(list)
        for place, pieces in self.holders(ranks, view).items():
            holders, columns = zip(*pieces, strict=True)
            groups[self.checkpoints[place].layout == LOCAL, holders].append((place, *columns))
        return {key: (np.array(table)[:, 0], np.array(table)[:, 1:].T) for key, table in groups.items()}
