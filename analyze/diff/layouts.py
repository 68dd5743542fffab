"""Tells a tensor that two implementations merely lay out differently from one that is wrong.

Such a checkpoint is far off in every layer, and what the model computes from it is right.
"""

from collections import defaultdict

import numpy as np

from tapreport.tap.format import roles
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.noise import limits
from tapreport.tap.noise.floor import Floor

# What every implementation has to agree on, unlike the tensors inside a block.
_EDGES = (roles.EMBED, roles.BLOCK_IN, roles.HEADS, roles.BLOCK_OUT, roles.RESIDUAL, roles.FINAL, roles.LOGITS)


def other_layouts(floor: Floor, checkpoints: list[Checkpoint]) -> dict[str, list[int]]:
    """The indices of such checkpoints, by their name within a layer."""
    error, growth = np.zeros(len(checkpoints)), np.zeros(len(checkpoints))
    indices = defaultdict(list)
    for at, checkpoint in enumerate(checkpoints):
        if len(rows := np.flatnonzero(~np.isnan(floor.error[:, at]))):
            error[at], growth[at] = (np.median(each[rows, at]) for each in (floor.error, floor.growth))
            indices[checkpoint.name if checkpoint.layer is None else checkpoint.name.partition(".")[2]].append(at)
    far_off = {
        part: own
        for part, own in indices.items()
        if np.isfinite(error[own]).all() and error[own].min() > limits.OTHER_LAYOUT
    }
    # The floor after a far-off checkpoint has risen with it, so its witnesses are held to the floor before it.
    found: dict[str, list[int]] = {}
    role_of = {part: checkpoints[own[0]].role for part, own in indices.items()}
    edge_parts = {part for part, role in role_of.items() if role in _EDGES}
    for part, own in sorted(far_off.items(), key=lambda item: item[0] not in edge_parts):
        noise = float(np.median(floor.noise[:, own[0]]))
        edges = sorted(at for name in edge_parts - {part, *found} for at in indices.get(name, ()) if at > own[0])
        witnesses = [at for at in edges if at < own[1]] or edges[:1] if len(own) > 1 else edges
        quiet = bool(witnesses) and error[witnesses].max() < min(limits.OTHER_LAYOUT, limits.LAYOUT_GROWTH * noise)
        # Nothing in a prefill need read the cache, so there only the same values in another order pass.
        same_norm = np.abs(growth[own]).max() < limits.LAYOUT_QUIET * noise
        if quiet and error[own[0]] > limits.LAYOUT_LOUD * noise and (role_of[part] != roles.KV or same_norm):
            found[part] = own
    return found


def feeds(checkpoints: list[Checkpoint], inner: int, checkpoint_index: int) -> bool:
    """Whether that checkpoint is the output of the block that holds `inner`."""
    later = range(inner + 1, len(checkpoints))
    end = next((at for at in later if checkpoints[at].role == roles.BLOCK_OUT), inner)
    return inner < checkpoint_index <= end
