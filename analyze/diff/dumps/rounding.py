"""Judges one row of two dumps against the noise floor, as `diff` judges many."""

from dataclasses import replace

import numpy as np

from tapreport.analyze.reader.dump import Dump
from tapreport.tap.noise import limits
from tapreport.tap.noise.distance import Distances, relative
from tapreport.tap.noise.divergence import DivergenceDetector
from tapreport.tap.noise.floor import ComparedRows, Floor
from tapreport.tap.noise.precision import Precision, coarsest

from .measure import Measure
from .rows import RowPair

_ROUNDING_CAN_MAKE = ("one_head", "one_shard")


def precision_of(a: Dump, b: Dump) -> Precision | None:
    """None unless both dumps say how they were computed, and so can be expected to round alike."""
    extras = a.extra, b.extra
    if not all(isinstance(each.get("dtype"), str) for each in extras):
        return None
    if bool(a.extra.get("quantized")) != bool(b.extra.get("quantized")):
        return None
    dtype = coarsest(*((each["dtype"], each.get("cache_dtype"), each.get("device", "cpu")) for each in extras))
    return Precision(dtype, any(each.get("moe") for each in extras), bool(a.extra.get("quantized")))


def against_noise(rows: RowPair, measures: list[Measure], pos: int, precision: Precision) -> tuple[list[Measure], bool]:
    """The measures, marked from the first that exceeds the noise, and whether that is certain."""
    checkpoints = [rows.checkpoint(each.checkpoint) for each in measures]
    checkpoints = [replace(c, discrete=m.integer or c.rescaled) for c, m in zip(checkpoints, measures, strict=True)]
    zero = np.zeros(1, np.int64)
    floor = Floor.of(
        _distances(measures), checkpoints, ComparedRows(zero, zero + pos, zero, zero > 0, zero > 0), precision
    )
    noise, times, erratic = floor.noise[0], floor.error[0] / floor.lone_noise[0], floor.erratic[0]
    measures = [replace(each, noise=own, above=False) for each, own in zip(measures, noise.tolist(), strict=True)]

    divergences = DivergenceDetector(floor).divergences()
    faults = [divergence.checkpoint_index for divergence in divergences if divergence.certain]
    for checkpoint_index in np.flatnonzero((times > limits.WITH_A_PATTERN) & ~erratic).tolist():
        if (pattern := rows.pattern(measures[checkpoint_index])) and pattern.name not in _ROUNDING_CAN_MAKE:
            faults.append(checkpoint_index)
    if (first := min(faults or [each.checkpoint_index for each in divergences], default=None)) is None:
        return measures, True
    above = (np.arange(len(measures)) >= first) & (floor.error[0] > limits.WITH_A_PATTERN * noise[first])
    above[first] = True
    if first and measures[first - 1].integer and measures[first - 1].differing:  # other experts are the cause
        above[first - 1] = True
    return [replace(each, above=own) for each, own in zip(measures, above.tolist(), strict=True)], bool(faults)


def _distances(measures: list[Measure]) -> Distances:
    distances = Distances.unknown((1, len(measures)))
    for checkpoint_index, each in enumerate(measures):
        (norm_a, norm_b), peak = each.norms, each.peak or 0
        distance, growth = relative((each.rel or 0) * norm_b if norm_b else norm_a, norm_b, norm_a)
        distances.distance[0, checkpoint_index] = np.inf if each.nonfinite else distance
        distances.growth[0, checkpoint_index] = 0 if each.nonfinite else growth
        distances.peak[0, checkpoint_index] = min(peak, 1e30)
        distances.spiky[0, checkpoint_index] = peak > limits.SPIKY * norm_b
    distances.exact.fill(True)
    return distances
