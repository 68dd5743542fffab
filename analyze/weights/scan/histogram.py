"""A histogram that is exact in one pass: its bins' width is a power of two, so the bins of any two parts line up."""

import math
from dataclasses import dataclass

import numpy as np

from tapreport.analyze.weights.dtypes import Array

MOST_BINS = 16
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Histogram:
    power: int  # a bin is 2**power wide
    first: int  # the first bin starts at first * 2**power
    counts: tuple[int, ...]

    @classmethod
    def of(cls, values: Array, repeats: Array | None, low: float, high: float, whole: bool) -> "Histogram":
        """`low` and `high` are the ends of the values, which are float64, and `whole` numbers or not."""
        power = math.frexp(high / 2 - low / 2)[1] - 5 if high > low else -1074
        power = max(power, math.frexp(max(-low, high))[1] - 53 if low or high else -1074, 0 if whole else -1074)
        while math.floor(math.ldexp(high, -power)) - (first := math.floor(math.ldexp(low, -power))) >= MOST_BINS:
            power += 1
        scaled = values * 2.0**-power if abs(power) < 1000 else np.ldexp(values, -power)
        bins = (np.floor(scaled, out=scaled) - first).astype(np.intp)
        return cls(power, first, tuple(int(number) for number in np.bincount(bins, repeats)))

    def __add__(self, other: "Histogram") -> "Histogram":
        power = max(self.power, other.power)
        while True:
            bins = [
                ((part.first + number) >> (power - part.power), count)
                for part in (self, other)
                for number, count in enumerate(part.counts)
            ]
            first, last = min(bins)[0], max(bins)[0]
            if last - first < MOST_BINS:
                break
            power += 1
        counts = [0] * (last - first + 1)
        for number, count in bins:
            counts[number - first] += count
        return Histogram(power, first, tuple(counts))

    @property
    def width(self) -> float:
        return math.ldexp(1, self.power)

    @property
    def start(self) -> float:
        return self.first * self.width


def bars(counts: list[int]) -> str:
    """Only an empty bin is blank, so a lone outlier shows."""
    return "".join(_BARS[(len(_BARS) * count - 1) // max(counts)] if count else " " for count in counts)
