"""A tensor in any format: chunks of strided bytes, of which any box can be read."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .dtypes import Array, Dtype
from .files import File
from .tiles import TILE_BYTES, Box, Index, tiles

MOST_AXES = 32
# Bytes between rows that are cheaper to read than to skip.
LOCAL_GAP, REMOTE_GAP = 1 << 15, 1 << 20


def is_index(value: object) -> bool:
    """Whether a file's idea of a shape, an offset or strides is one."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= MOST_AXES
        and all(type(number) is int and 0 <= number < 1 << 62 for number in value)
    )


@dataclass(frozen=True)
class TensorLayout:
    file: File
    offset: int
    strides: Index  # in bytes

    @classmethod
    def dense(cls, file: File, offset: int, shape: Index, dtype: Dtype) -> "TensorLayout":
        return cls(file, offset, tuple(dtype.size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def moved(self, by: Index) -> "TensorLayout":
        return TensorLayout(self.file, self.offset + sum(map(int.__mul__, by, self.strides)), self.strides)

    def read(self, size: Index, dtype: Dtype) -> Array:
        strides = [stride if length > 1 else 0 for length, stride in zip(size, self.strides, strict=True)]
        span = dtype.size + sum((length - 1) * stride for length, stride in zip(size, strides, strict=True))
        widest = max(strides, default=0)
        close = widest <= (REMOTE_GAP if self.file.location.remote else LOCAL_GAP)
        if span <= math.prod(size) * dtype.size or (close and span <= TILE_BYTES):
            return np.ndarray(size, dtype.word, self.file.read(self.offset, span), strides=strides)
        axis = strides.index(widest)
        half = size[axis] // 2
        rest = TensorLayout(self.file, self.offset + half * widest, self.strides)
        parts = [(self, half), (rest, size[axis] - half)]
        return np.concatenate([part.read(put(size, axis, length), dtype) for part, length in parts], axis)


def put(index: Index, axis: int, value: int) -> Index:
    return (*index[:axis], value, *index[axis + 1 :])


@dataclass(frozen=True)
class Chunk:
    box: Box
    file: str
    # Finding the bytes can take reads of its own, so it waits until they are wanted.
    locate: Callable[[], TensorLayout]


@dataclass(frozen=True, eq=False)
class Tensor:
    path: tuple[str, ...]  # the keys that lead to it
    dtype: Dtype
    words: Index  # the shape as stored
    chunks: tuple[Chunk, ...]
    fastest: Index | None = None  # its axes by stride, unless that is row-major
    storage: Hashable = None  # equal for aliases
    unreadable: str | None = None  # why

    @cached_property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def shape(self) -> Index:
        return (*self.words[:-1], self.words[-1] * self.dtype.lanes) if self.words else ()

    @property
    def elements(self) -> int:
        return math.prod(self.words) * self.dtype.lanes

    @property
    def nbytes(self) -> int:
        return math.prod(self.words) * self.dtype.size

    @property
    def order(self) -> Index:
        return self.fastest or tuple(reversed(range(len(self.words))))

    def tiles(self) -> Iterator[Box]:
        return tiles(self.words, [self.order], TILE_BYTES // self.dtype.size)

    def file_at(self, index: Index | None = None) -> str | None:
        """The file that holds a value, or the first of the tensor's files."""
        if index:
            word = (*index[:-1], index[-1] // self.dtype.lanes)
            return next((chunk.file for chunk, _ in self._within(Box(word, (1,) * len(word)))), None)
        return self.chunks[0].file if self.chunks else None

    def read(self, box: Box) -> Array:
        """The box's words, flat and in row-major order."""
        whole = None
        for chunk, shared in self._within(box):
            inside = tuple(map(int.__sub__, shared.start, chunk.box.start))
            part = chunk.locate().moved(inside).read(shared.size, self.dtype)
            if shared == box:
                return part.ravel()
            whole = np.zeros(box.size, self.dtype.word) if whole is None else whole
            corner = map(int.__sub__, shared.start, box.start)
            whole[tuple(slice(at, at + length) for at, length in zip(corner, shared.size, strict=True))] = part
        assert whole is not None, "a readable tensor's chunks cover it"
        return whole.ravel()

    @cached_property
    def corners(self) -> tuple[Array, Array]:
        """Where each chunk starts and stops: [chunks, axes]."""
        starts = np.array([chunk.box.start for chunk in self.chunks], np.int64)
        return starts, starts + np.array([chunk.box.size for chunk in self.chunks], np.int64)

    def _within(self, box: Box) -> Iterator[tuple[Chunk, Box]]:
        if len(self.chunks) == 1:
            yield self.chunks[0], box
            return
        starts = np.maximum(self.corners[0], box.start)
        sizes = np.minimum(self.corners[1], np.add(box.start, box.size)) - starts
        for number in np.flatnonzero((sizes > 0).all(axis=1)):
            yield self.chunks[number], Box(tuple(starts[number].tolist()), tuple(sizes[number].tolist()))


def in_one_piece(path: tuple[str, ...], dtype: Dtype, words: Index, layout: TensorLayout) -> Tensor:
    return Tensor(path, dtype, words, (Chunk(Box.whole(words), layout.file.name, lambda: layout),))
