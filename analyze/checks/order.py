"""One execution order for the checkpoints of all ranks, pipeline stages end to end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...tap.prints import Floats
from ...tap.record import Checkpoint, Flags, Header


class Order:
    def __init__(self, headers: dict[int, Header]) -> None:
        by_name: dict[str, Checkpoint] = {}
        # Within a stage the fullest table leads, in case ranks were recorded at different levels.
        for header in sorted(headers.values(), key=lambda header: (header.coords.pp, -len(header.checkpoints))):
            for checkpoint in header.checkpoints:
                by_name.setdefault(checkpoint.name, checkpoint)
        self.checkpoints = list(by_name.values())
        index = {name: place for place, name in enumerate(by_name)}
        self._places = {r: np.array([index[c.name] for c in h.checkpoints], np.intp) for r, h in headers.items()}
        self._whole = {r for r, places in self._places.items() if places.tolist() == list(range(len(index)))}

    def places(self, rank: int) -> NDArray[np.intp]:
        """Where each of a rank's checkpoints stands."""
        return self._places[rank]

    def spread(self, rank: int, values: Any, fill: Any) -> NDArray[Any]:
        """A rank's [..., its checkpoints] as [..., all checkpoints]."""
        if rank in self._whole:
            return np.array(values)
        result = np.full((*values.shape[:-1], len(self.checkpoints)), fill, values.dtype)
        result[..., self._places[rank]] = values
        return result

    def locate(self, place: int, seen: Flags) -> dict[str, Any]:
        """A finding's fields for the checkpoint at `place`. The last good one is the last before it that was seen."""
        checkpoint, before = self.checkpoints[place], np.flatnonzero(seen[:place])
        last_good = self.checkpoints[before[-1]].name if len(before) else None
        return {"checkpoint": checkpoint.name, "layer": checkpoint.layer, "last_good": last_good}

    def differing(self, apart: Floats) -> list[str]:
        return [self.checkpoints[place].name for place in np.flatnonzero(apart > 0)]
