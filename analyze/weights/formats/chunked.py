"""Checks that a tensor's chunks make up all of it, once."""

import math
from dataclasses import replace

import numpy as np

from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.inventory import LOST, Weights
from tapreport.analyze.weights.tensor import Tensor


def add_chunked(weights: Weights, tensor: Tensor, listed_in: str) -> None:
    # Replicas are listed under one offset, and empty shards hold nothing.
    chunks = {chunk.box: chunk for chunk in tensor.chunks if chunk.box.volume}
    tensor = replace(tensor, chunks=tuple(chunks.values()))
    if not tensor.unreadable and (problem := _problem(tensor)):
        message = f"The chunks of {tensor.name} {problem}."
        weights.findings.append(
            fault("incomplete_tensor", f"{tensor.name} is incomplete", message, tensor=tensor.name, file=listed_in)
        )
        tensor = replace(tensor, unreadable=LOST)
    weights.add(tensor)


def _problem(tensor: Tensor) -> str | None:
    if any(not len(chunk.box.start) == len(chunk.box.size) == len(tensor.words) for chunk in tensor.chunks):
        return "do not have its number of axes"
    if tensor.chunks and (tensor.corners[1] > tensor.words).any():
        return f"reach outside its shape {list(tensor.words)}"
    held, needed = sum(chunk.box.volume for chunk in tensor.chunks), math.prod(tensor.words)
    if held != needed:
        return f"hold {held:,} elements, and it has {needed:,}"
    return "overlap, and leave a gap" if len(tensor.chunks) > 1 and _overlap(tensor) else None


def _overlap(tensor: Tensor) -> bool:
    starts, stops = tensor.corners
    cuts = [np.unique(np.concatenate([starts[:, axis], stops[:, axis]])) for axis in range(starts.shape[1])]
    if math.prod(len(cut) - 1 for cut in cuts) == len(starts):  # a grid, as nearly always
        cells = [np.searchsorted(cut, [starts[:, axis], stops[:, axis]]) for axis, cut in enumerate(cuts)]
        if all((last - first == 1).all() for first, last in cells):
            return False
    return any(((starts[:n] < stops[n]) & (stops[:n] > starts[n])).all(axis=1).any() for n in range(1, len(starts)))
