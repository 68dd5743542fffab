"""How far the two best logits of a row moved against each other, between two computations of it."""

from typing import Any

import numpy as np

from tapreport.tap.format.records import NewRequest
from tapreport.tap.format.types import Floats

_NEUTRAL = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "min_tokens": 0, "masks": []}


def gap_scale(request: NewRequest | None) -> float:
    """What turns its recorded gaps into gaps between raw logits. NaN if masks or penalties have changed them."""
    if request is None or any(request.sampling.get(name) not in (None, neutral) for name, neutral in _NEUTRAL.items()):
        return np.nan
    heat = None if request.sampling.get("teacher_forced") else request.sampling.get("temperature")
    # At temperature 0, a request that is not `greedy` has a custom sampler.
    if not isinstance(heat, int | float | None) or (heat == 0 and not request.greedy):
        return np.nan
    return heat or 1.0


def signed_gaps(good: Any, bad: Any) -> Floats:
    """The good rows' gaps, for the bad rows' two best tokens. Each side has `argmax`, `runner_up` and `gap` arrays.

    With another best token the gap is at most minus its own, and with only another runner-up it is not known.
    """
    same = (good["argmax"] == bad["argmax"]) & (good["runner_up"] == bad["runner_up"])
    sign = np.where(same, 1, np.where(good["argmax"] != bad["argmax"], -1, np.nan))
    return np.asarray(np.where((good["argmax"] >= 0) & (bad["argmax"] >= 0), good["gap"] * sign, np.nan))
