"""Rearranges tensors without reading them: each view is the same bytes, as other chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tapreport.analyze.weights.tensor import Chunk, Tensor, TensorLayout, put
from tapreport.analyze.weights.tiles import Box, Index


def named(tensor: Tensor, name: str) -> Tensor:
    return replace(tensor, path=(name,))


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


def joined(parts: Sequence[Tensor]) -> Tensor:
    """torch.cat(parts)"""
    chunks, rows = [], 0
    for part in parts:
        for chunk in part.chunks:
            start = put(chunk.box.start, 0, chunk.box.start[0] + rows)
            chunks.append(replace(chunk, box=Box(start, chunk.box.size)))
        rows += part.words[0]
    why = next((part.unreadable for part in parts if part.unreadable), None)
    if len({(part.dtype, part.words[1:]) for part in parts}) > 1:
        why, chunks = "its parts differ in shape or dtype", []
    return replace(parts[0], words=put(parts[0].words, 0, rows), chunks=tuple(chunks), storage=None, unreadable=why)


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
