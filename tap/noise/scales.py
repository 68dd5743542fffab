"""Values that are stored as fp8 over a power of two. Any rounding can tip that scale, and halve or double them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tapreport.tap.format import roles
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.types import Flags

from . import limits
from .distance import Distances


def scaled_together(checkpoints: Sequence[Checkpoint]) -> list[list[int]]:
    """The indices of such values and of their scales. A cache row whose one scale is not recorded stands alone."""
    groups: dict[object, list[int]] = defaultdict(list)
    row = None
    for at, checkpoint in enumerate(checkpoints):
        row = at if checkpoint.role == roles.KV else row
        if checkpoint.role == roles.SCALE and row is not None and checkpoints[row].layer == checkpoint.layer:
            groups[row] = [row, at]
        elif checkpoint.rescaled:
            groups[at if at == row else (checkpoint.layer,)].append(at)
    return list(groups.values())


def tipped(distances: Distances, checkpoints: Sequence[Checkpoint]) -> Flags:
    """The cells whose distance says nothing, as tipped scales explain it.

    That changes both the values and their scales, and no element by more than a factor of two.
    """
    flags = np.zeros(distances.distance.shape, bool)
    for group in scaled_together(checkpoints):
        distance, octaves = distances.distance[:, group], np.abs(distances.growth[:, group]) / np.log(2)
        near = (distance < limits.TIPPED) | distances.stretched[:, group]
        explained = (distance > 0) & np.isfinite(distance) & near & (octaves < limits.TIPPED)
        if len(group) == 1:
            explained &= octaves > 1 / limits.TIPPED
        flags[:, group] = explained.all(1, keepdims=True)
    return flags


def tipping_hides(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """What a report says that it could not check for this reason, if anything."""
    why = "a row of fp8 values is not judged where rounding may have halved or doubled its scales; what follows it is"
    return [why] if scaled_together(checkpoints) else []
