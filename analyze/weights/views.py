"""Rearranges tensors without reading them: each view is the same bytes, as other chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from .tensor import Chunk, Tensor, TensorLayout, put
from .tiles import Box, Index

MOST_STACKED = 1 << 14


def narrowed(tensor: Tensor, start: int, stop: int) -> Tensor:
    """tensor[start:stop]"""
    chunks = tuple(filter(None, (_cut(chunk, start, stop) for chunk in tensor.chunks)))
    return replace(tensor, words=put(tensor.words, 0, stop - start), chunks=chunks, storage=None)


def unstacked(tensor: Tensor) -> list[Tensor]:
    """list(tensor)"""
    rows: list[list[Chunk]] = [[] for _ in range(tensor.words[0])]
    for chunk in tensor.chunks:
        for number in range(chunk.box.start[0], chunk.box.start[0] + chunk.box.size[0]):
            if row := _cut(chunk, number, number + 1):
                rows[number].append(_with_axes(row, lambda index, _: index[1:]))
    return [
        Tensor(tensor.path, tensor.dtype, tensor.words[1:], tuple(row), unreadable=tensor.unreadable) for row in rows
    ]


def split(tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """tensor.split(sizes)"""
    return [narrowed(tensor, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def every_other(tensor: Tensor, first: int) -> Tensor:
    """tensor[first::2]"""
    chunks = tuple(filter(None, (_every_other(chunk, first) for chunk in tensor.chunks)))
    return replace(tensor, words=put(tensor.words, 0, (tensor.words[0] - first + 1) // 2), chunks=chunks, storage=None)


def joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """torch.cat(parts, axis)"""
    chunks, length = [], 0
    for part in parts:
        for chunk in part.chunks:
            start = put(chunk.box.start, axis, chunk.box.start[axis] + length)
            chunks.append(replace(chunk, box=Box(start, chunk.box.size)))
        length += part.words[axis]
    why = next((part.unreadable for part in parts if part.unreadable), None)
    if len({(part.dtype, put(part.words, axis, 0)) for part in parts}) > 1:
        why, chunks = "its parts differ in shape or dtype", []
    words = put(parts[0].words, axis, length)
    return replace(parts[0], words=words, chunks=tuple(chunks), storage=None, unreadable=why)


def interleaved(parts: Sequence[Tensor], groups: int) -> Tensor:
    """The first group of each part's rows, then the second group of each, and so on."""
    pieces = [split(part, [part.words[0] // groups] * groups) for part in parts]
    return joined([piece for group in zip(*pieces, strict=True) for piece in group])


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """torch.stack(parts)"""
    return joined([_reshaped(part, lambda index, new: (new, *index)) for part in parts])


def transposed(tensor: Tensor) -> Tensor:
    """tensor.mT"""
    last = len(tensor.words) - 1
    fastest = tuple({last: last - 1, last - 1: last}.get(axis, axis) for axis in tensor.order)
    return replace(_reshaped(tensor, lambda index, _: (*index[:-2], index[-1], index[-2])), fastest=fastest)


# Reorders, drops or adds axes. It gets an index, and the value for an axis that it adds.
_Change = Callable[[Index, int], Index]


def _reshaped(tensor: Tensor, change: _Change) -> Tensor:
    chunks = tuple(_with_axes(chunk, change) for chunk in tensor.chunks)
    return Tensor(tensor.path, tensor.dtype, change(tensor.words, 1), chunks, unreadable=tensor.unreadable)


def _with_axes(chunk: Chunk, change: _Change) -> Chunk:
    def locate() -> TensorLayout:
        layout = chunk.locate()
        return TensorLayout(layout.file, layout.offset, change(layout.strides, 0))

    return Chunk(Box(change(chunk.box.start, 0), change(chunk.box.size, 1)), chunk.file, locate)


def _cut(chunk: Chunk, start: int, stop: int) -> Chunk | None:
    first = max(start, chunk.box.start[0])
    rows = min(stop, chunk.box.start[0] + chunk.box.size[0]) - first
    if rows <= 0:
        return None
    box = Box(put(chunk.box.start, 0, first - start), put(chunk.box.size, 0, rows))
    return Chunk(box, chunk.file, lambda: chunk.locate().moved((first - chunk.box.start[0],)))


def _every_other(chunk: Chunk, first: int) -> Chunk | None:
    skipped = (first - chunk.box.start[0]) % 2
    rows = (chunk.box.size[0] - skipped + 1) // 2
    if rows <= 0:
        return None

    def locate() -> TensorLayout:
        layout = chunk.locate().moved((skipped,))
        return TensorLayout(layout.file, layout.offset, put(layout.strides, 0, 2 * layout.strides[0]))

    start = put(chunk.box.start, 0, (chunk.box.start[0] + skipped) // 2)
    return Chunk(Box(start, put(chunk.box.size, 0, rows)), chunk.file, locate)
