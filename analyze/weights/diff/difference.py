"""Compares two tensors of one shape, tile by tile."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tapreport.analyze.weights.dtypes import Array, Dtype
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import TILE_BYTES, Box, Index, earliest, slices, tiles
from tapreport.analyze.weights.work import Job

_CORNER = 4096


@dataclass(frozen=True)
class Difference:
    count: int = 0
    first: Index | None = None
    nonfinite: int = 0  # of those that differ, how many are not finite on a side
    largest: float | None = None  # among the others
    largest_at: Index | None = None

    def __add__(self, other: "Difference") -> "Difference":
        wider = other if other.largest is not None and (self.largest is None or other.largest > self.largest) else self
        first = earliest(self.first, other.first)
        return Difference(
            self.count + other.count, first, self.nonfinite + other.nonfinite, wider.largest, wider.largest_at
        )


def comparable(a: Tensor, b: Tensor) -> bool:
    special = any(dtype.kind == "opaque" or dtype.lanes > 1 for dtype in (a.dtype, b.dtype))
    return a.shape == b.shape and (a.dtype == b.dtype or not special)


def shared_tiles(a: Tensor, b: Tensor, size: int = TILE_BYTES) -> Iterator[Box]:
    return tiles(a.words, [a.order, b.order], size // max(a.dtype.size, b.dtype.size))


def difference_jobs(a: Tensor, b: Tensor) -> Iterator[Job[Difference]]:
    # Half a tile of each, so that both stay in cache.
    boxes = shared_tiles(a, b, TILE_BYTES // 2) if comparable(a, b) else ()
    return (Job(box.volume * a.dtype.size, partial(_compare, a, b, box)) for box in boxes)


def same_words(a: Array, b: Array) -> bool:
    wide = np.uint64 if a.nbytes % 8 == 0 else np.uint8
    return bool((a.view(wide) == b.view(wide)).all())


def corner(tensor: Tensor) -> Box:
    return next(tiles(tensor.words, [tuple(reversed(range(len(tensor.words))))], _CORNER))


def corner_first(a: Tensor, b: Tensor) -> Iterator[Box]:
    """The tiles, after a small one, as most guesses fail there."""
    boxes = shared_tiles(a, b)
    return itertools.chain([corner(a)], boxes) if a.elements > _CORNER else boxes


def identical(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.words) == (b.dtype, b.words) and all(
        same_words(a.read(box), b.read(box)) for box in corner_first(a, b)
    )


def _compare(a: Tensor, b: Tensor, box: Box) -> Difference:
    words_a, words_b, found = a.read(box), b.read(box), Difference()
    if a.dtype == b.dtype and same_words(words_a, words_b):
        return found
    codes_b = b.dtype.unpack(words_b)
    for start, part_a in slices(a.dtype.unpack(words_a)):
        part_b = codes_b[start : start + len(part_a)]
        differing = np.flatnonzero(
            part_a != part_b if a.dtype == b.dtype else _unequal(a.dtype, part_a, b.dtype, part_b)
        )
        if not len(differing):
            continue
        if len(differing) < len(part_a):
            part_a, part_b = part_a[differing], part_b[differing]
        gaps = _gaps(a.dtype, part_a, b.dtype, part_b)
        finite = np.isfinite(gaps)
        first, nonfinite = (
            box.index_of(start + int(differing[0]), a.dtype.lanes),
            len(gaps) - int(np.count_nonzero(finite)),
        )
        widest = int((np.where(finite, gaps, -1) if nonfinite else gaps).argmax())
        largest = (gaps[widest].item(), box.index_of(start + int(differing[widest]), a.dtype.lanes))
        found += Difference(len(gaps), first, nonfinite, *(largest if finite[widest] else (None, None)))
    return found


def _unequal(dtype_a: Dtype, a: Array, dtype_b: Dtype, b: Array) -> Array:
    """Across dtypes there are no bits to compare, only values."""
    a, b = dtype_a.decode(a), dtype_b.decode(b)
    unequal: Array = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return unequal


def _gaps(dtype_a: Dtype, a: Array, dtype_b: Dtype, b: Array) -> Array:
    if dtype_a == dtype_b and dtype_a.kind == "integer":  # exact, where float64 would round
        a, b = dtype_a.decode(a), dtype_b.decode(b)
        return np.asarray(np.maximum(a, b) - np.minimum(a, b)).view(dtype_a.word)
    return np.asarray(np.abs(dtype_a.widen(a) - dtype_b.widen(b)))
