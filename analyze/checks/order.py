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
        self._places = {rank: [index[c.name] for c in header.checkpoints] for rank, header in headers.items()}

    def spread(self, rank: int, values: Any, fill: Any) -> NDArray[Any]:
        """A rank's [..., its checkpoints] as [..., all checkpoints]."""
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
