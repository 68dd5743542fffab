"""Cuts a tensor into boxes that are small enough to hold, and cheap to read."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .dtypes import Array

Index = tuple[int, ...]

TILE_BYTES = 4 << 20
# Elements that are widened at a time, so that the temporaries stay in cache.
SLICE = 1 << 16


@dataclass(frozen=True)
class Box:
    start: Index
    size: Index

    @classmethod
    def whole(cls, shape: Index) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def index_of(self, flat: int, lanes: int = 1) -> Index:
        """Where in the tensor this box's value number `flat` lies."""
        word, lane = divmod(flat, lanes)
        index = [start + int(at) for start, at in zip(self.start, np.unravel_index(word, self.size), strict=True)]
        return (*index[:-1], index[-1] * lanes + lane) if index else ()


def tiles(shape: Index, orders: Sequence[Index], words: int) -> Iterator[Box]:
    """Boxes of at most `words`. Each order lists axes from fastest to slowest, and the boxes suit them all."""
    if 0 in shape:
        return
    size = [1] * len(shape)
    for order in itertools.cycle(orders):
        axis = next((axis for axis in order if size[axis] < shape[axis]), None)
        if axis is None:
            break
        longer = min(shape[axis], 2 * size[axis], size[axis] * words // math.prod(size))
        if longer == size[axis]:
            break
        size[axis] = longer
    for start in itertools.product(*(range(0, length, step) for length, step in zip(shape, size, strict=True))):
        yield Box(start, tuple(min(step, length - at) for at, step, length in zip(start, size, shape, strict=True)))


def slices(words: Array, length: int = SLICE) -> Iterator[tuple[int, Array]]:
    for start in range(0, len(words), length):
        yield start, words[start : start + length]


def earliest(*indices: Index | None) -> Index | None:
    return min((index for index in indices if index is not None), default=None)
