"""One execution order for the checkpoints of all ranks, pipeline stages end to end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.records import Checkpoint, Header
from tapreport.tap.format.types import Flags, Floats


class CheckpointOrder:
    def __init__(self, headers: dict[int, Header]) -> None:
        by_name: dict[str, Checkpoint] = {}
        # Within a stage the fullest table leads, in case ranks were recorded at different levels.
        for header in sorted(headers.values(), key=lambda header: (header.coords.pp, -len(header.checkpoints))):
            for checkpoint in header.checkpoints:
                by_name.setdefault(checkpoint.name, checkpoint)
        self.checkpoints = list(by_name.values())
        index = {name: at for at, name in enumerate(by_name)}
        self._indices = {r: np.array([index[c.name] for c in h.checkpoints], np.intp) for r, h in headers.items()}
        self._whole = {r for r, indices in self._indices.items() if indices.tolist() == list(range(len(index)))}

    def indices(self, rank: int) -> NDArray[np.intp]:
        """Where each of a rank's checkpoints stands."""
        return self._indices[rank]

    def spread(self, rank: int, values: Any, fill: Any) -> NDArray[Any]:
        """A rank's [..., its checkpoints] as [..., all checkpoints]."""
        if rank in self._whole:
            return np.array(values)
        result = np.full((*values.shape[:-1], len(self.checkpoints)), fill, values.dtype)
        result[..., self._indices[rank]] = values
        return result

    def locate(self, checkpoint_index: int, seen: Flags) -> dict[str, Any]:
        """A finding's fields for that checkpoint. The last good one is the last before it that was seen."""
        checkpoint, before = self.checkpoints[checkpoint_index], np.flatnonzero(seen[:checkpoint_index])
        last_good = self.checkpoints[before[-1]].name if len(before) else None
        return {"checkpoint": checkpoint.name, "layer": checkpoint.layer, "last_good": last_good}

    def differing(self, distance: Floats | Flags) -> list[str]:
        return [self.checkpoints[at].name for at in np.flatnonzero(distance > 0)]
