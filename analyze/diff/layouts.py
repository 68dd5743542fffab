"""Tells a tensor that two implementations merely lay out differently from one that is wrong.

Such a checkpoint is far off in every layer, and what the model computes from it is right.
"""

from collections import defaultdict

import numpy as np

from ...tap.record import Checkpoint
from .floor import Floor

# What every implementation has to agree on, unlike the tensors inside a block.
_EDGES = {"embed", "attn.in", "attn.heads", "attn.out", "mlp.in", "mlp.out", "resid", "final", "logits"}
_FAR_OFF = 0.1
_LOUD = 3  # times the floor, for the median row
_QUIET = 2
_GROWTH = 8  # what rounding can add on the way to a witness


def other_layouts(floor: Floor, checkpoints: list[Checkpoint]) -> dict[str, list[int]]:
    """The places of such checkpoints, by their name within a layer."""
    error, growth = np.zeros(len(checkpoints)), np.zeros(len(checkpoints))
    places = defaultdict(list)
    for place, checkpoint in enumerate(checkpoints):
        if len(rows := np.flatnonzero(~np.isnan(floor.error[:, place]))):
            error[place], growth[place] = (np.median(each[rows, place]) for each in (floor.error, floor.growth))
            places[checkpoint.name if checkpoint.layer is None else checkpoint.name.partition(".")[2]].append(place)
    far_off = {
        part: own for part, own in places.items() if np.isfinite(error[own]).all() and error[own].min() > _FAR_OFF
    }
    # The floor after a far-off checkpoint has risen with it, so its witnesses are held to the floor before it.
    found: dict[str, list[int]] = {}
    for part, own in sorted(far_off.items(), key=lambda item: item[0] not in _EDGES):
        noise = float(np.median(floor.noise[:, own[0]]))
        edges = sorted(at for name in _EDGES - {part, *found} for at in places.get(name, ()) if at > own[0])
        witnesses = [at for at in edges if at < own[1]] or edges[:1] if len(own) > 1 else edges
        quiet = bool(witnesses) and error[witnesses].max() < min(_FAR_OFF, _GROWTH * noise)
        # Nothing in a prefill need read the cache, so there only the same values in another order pass.
        if quiet and error[own[0]] > _LOUD * noise and (part != "kv" or np.abs(growth[own]).max() < _QUIET * noise):
            found[part] = own
    return found


def feeds(checkpoints: list[Checkpoint], inner: int, place: int) -> bool:
    """Whether `place` is the output of the block that holds `inner`. If that is wrong, `inner` is no mere layout."""
    later = range(inner + 1, len(checkpoints))
    end = next((at for at in later if checkpoints[at].name.endswith(("attn.out", "mlp.out"))), inner)
    return inner < place <= end
