"""Pickled DTensors, and FSDP1's ShardedTensors. Each rank saves its part, and where in the whole it belongs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from tapreport.analyze.weights.tensor import Chunk, Tensor, is_index
from tapreport.analyze.weights.tiles import Box, Index

from .pickles import Inert


@dataclass(frozen=True)
class Placement:
    shape: Index  # of the whole
    order: tuple[Index, ...] | None  # for each axis, a key that sorts the parts along it. Replicas have the same keys.


def local_part(value: Any) -> tuple[Any, Placement] | None:
    """For a distributed tensor, this rank's plain tensor and its place."""
    if not (isinstance(value, Inert) and value.name == "torch._tensor._rebuild_from_type_v2"):
        return None
    try:
        _, kind, args, state = value.args
        if not kind.name.endswith((".DTensor", ".ShardedTensor")) or not is_index(args[2]):
            return None
        shape = tuple(args[2])
        if kind.name.endswith(".ShardedTensor"):
            (shard,) = state[0]
            offsets = shard.field("metadata").field("shard_offsets")
            known = is_index(offsets) and len(offsets) == len(shape)
            return shard.field("tensor"), Placement(shape, tuple((at,) for at in offsets) if known else None)
        attributes = state[1] if isinstance(state, tuple) else state
        return attributes["_local_tensor"], Placement(shape, _order(attributes["_spec"], len(shape)))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _order(spec: Inert, axes: int) -> tuple[Index, ...] | None:
    coordinate = spec.field("mesh").field("_coordinate_on_dim")
    if not is_index(coordinate):
        return None
    keys: list[list[int]] = [[] for _ in range(axes)]
    placed = zip(spec.field("placements"), coordinate, strict=True)
    # FSDP's strided shard divides what tensor parallelism has already cut.
    for placement, at in sorted(placed, key=lambda pair: pair[0].name.endswith("._StridedShard")):
        if placement.name.endswith("Shard"):
            keys[placement.field("dim")].append(at)
        elif not placement.name.endswith(".Replicate"):
            return None
    return tuple(map(tuple, keys))


def join_parts(parts: Sequence[tuple[Tensor, Placement]]) -> Tensor:
    """Every rank's part of one tensor, less the replicas."""
    first, shape = parts[0][0], parts[0][1].shape
    whole = Tensor(first.path, first.dtype, shape, ())
    if why := next((part.unreadable for part, _ in parts if part.unreadable), None):
        return replace(whole, unreadable=why)
    if any(place.order is None or place.shape != shape or part.dtype != first.dtype for part, place in parts):
        return replace(whole, unreadable="its ranks' parts are placed in a way that is not known")
    held = [(part, place.order or ()) for part, place in parts if part.chunks and len(part.words) == len(shape)]
    starts = []
    for axis in range(len(shape)):
        lengths = dict(sorted((order[axis], part.words[axis]) for part, order in held))
        starts.append(dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False)))
    chunks = []
    for part, order in held:
        start = tuple(starts[axis][key] for axis, key in enumerate(order))
        chunks.append(Chunk(Box(start, part.words), part.chunks[0].file, part.chunks[0].locate))
    return replace(whole, chunks=tuple(chunks))
