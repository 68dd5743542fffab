"""How near healthy rows come to each of the noise model's limits."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapreport.analyze.diff.sampler import SamplerDiff
from tapreport.tap.noise import limits
from tapreport.tap.noise.divergence import DivergenceDetector


@contextmanager
def watching() -> Iterator[dict[str, float]]:
    """The largest figures that any comparison reaches meanwhile, by the name of their limit."""
    largest: dict[str, float] = defaultdict(float)
    divergences, findings = DivergenceDetector.divergences, SamplerDiff.findings

    def see(name: str, values: Any) -> None:
        largest[name] = float(np.fmax.reduce(np.asarray(values, float), axis=None, initial=largest[name]))

    def see_rows(detector: DivergenceDetector) -> Any:
        for name, values in _multiples(detector):
            see(name, values)
        return divergences(detector)

    def see_gaps(diff: SamplerDiff) -> Any:
        see("GAP", diff.moved / diff._near_tie * limits.GAP)
        return findings(diff)

    with patch.object(DivergenceDetector, "divergences", see_rows), patch.object(SamplerDiff, "findings", see_gaps):
        yield largest


def _multiples(detector: DivergenceDetector) -> Iterator[tuple[str, Any]]:
    """Rows are chosen as the detector does."""
    floor, final = detector.floor, np.isfinite(detector.floor.drift)
    alone = floor.error / floor.lone_noise
    yield "ALONE", alone[~floor.erratic]
    yield "ALONE_IF_ERRATIC", alone[floor.erratic]
    yield "ALONE, at an onset", floor.error / floor.onset
    yield "STRETCHED", (np.abs(floor.growth) / floor.lone_noise)[floor.stretched & ~floor.erratic]
    yield (
        "STRETCHED, if erratic",
        (np.abs(floor.growth) / floor.lone_noise)[floor.stretched & floor.erratic & ~floor.tipping],
    )
    yield "SEEN_FLIP, as a distance", floor.error[floor.lone_noise > np.maximum(floor.noise, limits.SEEN_FLIP / 2)]
    few = np.where(floor.flippable, floor.lone_noise * detector._wary._hard_hit, floor.noise)
    for voters in detector._voters(np.arange(len(alone))):
        error, growth = floor.error[voters], floor.growth[voters]
        for size in limits.TOGETHER:
            noise = (few if size < limits.FEWEST_AFTER_A_FLIP else floor.noise)[voters]
            yield f"TOGETHER[{size}]", _reached(error / noise, size)
            yield f"TOGETHER[{size}], via the residual", _reached((error / noise)[:, floor.via_residual], size)
            if size in limits.BIASED:
                yield f"BIASED[{size}]", [_reached(sign * growth / noise, size) for sign in (1, -1)]
            if size in limits.DRIFT:
                yield f"DRIFT[{size}]", _reached((error / floor.drift)[:, final], size)


def _reached(times: Any, size: int) -> float:
    """The most that three quarters of `size` neighbours reach, at any checkpoint."""
    columns = (column[~np.isnan(column)] for column in times.T)
    windows = (np.sort(sliding_window_view(column, size)) for column in columns if len(column) >= size)
    return max((float(each[:, size // 4].max()) for each in windows), default=0)
