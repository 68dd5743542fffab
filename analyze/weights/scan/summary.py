"""The statistics of a tile, in a form that merges."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from tapreport.analyze.weights.dtypes import Array, Dtype
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import SLICE, Box, Index, earliest, slices
from tapreport.analyze.weights.work import Job

from .histogram import Histogram

HUGE = 1e30


@dataclass(frozen=True)
class Moments:
    """Of the finite values."""

    count: int
    low: float
    high: float
    mean: float
    squares: float  # the sum of squared distances from the mean
    histogram: Histogram

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count
        squares = self.squares + other.squares + gap * gap * self.count * share
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Moments(count, low, high, self.mean + gap * share, squares, self.histogram + other.histogram)


@dataclass(frozen=True)
class Summary:
    moments: Moments | None = None
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    large: int = 0
    huge: int = 0
    first_nonfinite: Index | None = None
    first_huge: Index | None = None
    first_large: Index | None = None

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.moments + other.moments if self.moments and other.moments else self.moments or other.moments,
            self.nan + other.nan,
            self.inf + other.inf,
            self.zeros + other.zeros,
            self.large + other.large,
            self.huge + other.huge,
            earliest(self.first_nonfinite, other.first_nonfinite),
            earliest(self.first_huge, other.first_huge),
            earliest(self.first_large, other.first_large),
        )


def summary_jobs(tensor: Tensor, large: float) -> Iterator[Job[Summary]]:
    large = np.inf if tensor.dtype.is_raw else large
    return (Job(box.volume * tensor.dtype.size, partial(_summarize, tensor, box, large)) for box in tensor.tiles())


def _summarize(tensor: Tensor, box: Box, large: float) -> Summary:
    dtype = tensor.dtype
    codes = dtype.unpack(tensor.read(box))
    if dtype.size <= 2 and len(codes) > SLICE // 2:
        # A narrow type has few codes: count each, and weigh its value by its count.
        repeats = _count_codes(codes)
        present = np.flatnonzero(repeats)
        summary = _measure(_real(dtype, present.astype(dtype.word)), repeats[present], large)
    else:
        summary = reduce(operator.add, (_measure(_real(dtype, part), None, large) for _, part in slices(codes)))

    def first(count: int, above: float | None) -> Index | None:
        for start, part in slices(codes) if count else ():
            values = _real(dtype, part).astype(np.float64)
            found = ~np.isfinite(values) if above is None else np.isfinite(values) & (np.abs(values) > above)
            if found.any():
                return box.index_of(start + int(found.argmax()), dtype.lanes)
        return None

    return replace(
        summary,
        first_nonfinite=first(summary.nan + summary.inf, None),
        first_huge=first(summary.huge, HUGE),
        first_large=first(summary.large, large),
    )


def _real(dtype: Dtype, codes: Array) -> Array:
    return np.abs(dtype.widen(codes)) if dtype.kind == "complex" else dtype.decode(codes)


def _count_codes(codes: Array) -> Array:
    if codes.itemsize == 2:
        counts: Array = reduce(
            operator.iadd, (np.bincount(part, minlength=1 << 16) for _, part in slices(codes, 1 << 19))
        )
        return counts
    even = len(codes) & ~1  # counting bytes in pairs halves the work
    pairs = _count_codes(codes[:even].view(np.uint16)).reshape(256, 256)
    return np.asarray(pairs.sum(axis=0) + pairs.sum(axis=1) + np.bincount(codes[even:], minlength=256))


def _measure(exact: Array, repeats: Array | None, large: float) -> Summary:
    def count(chosen: Array) -> int:
        return int(np.count_nonzero(chosen) if repeats is None else repeats[chosen].sum())

    whole = exact.dtype.kind in "iu"
    values = exact.astype(np.float64)
    low, high = ((exact if whole else values).min().item(), (exact if whole else values).max().item())
    if not -np.inf < low <= high < np.inf:
        finite = np.isfinite(values)
        bad = Summary(nan=count(np.isnan(values)), inf=count(np.isinf(values)))
        return (
            bad + _measure(values[finite], None if repeats is None else repeats[finite], large) if finite.any() else bad
        )
    total = len(values) if repeats is None else int(repeats.sum())
    mean = float(low) if low == high else float((values if repeats is None else values * repeats).sum()) / total
    squares = np.square(values - mean)
    histogram = Histogram.of(values, repeats, float(low), float(high), whole)
    moments = Moments(
        total, low, high, mean, float((squares if repeats is None else squares * repeats).sum()), histogram
    )
    above = [count(np.abs(values) > bound) if max(-low, high) > bound else 0 for bound in (large, HUGE)]
    return Summary(moments, zeros=count(values == 0), large=above[0], huge=above[1])
