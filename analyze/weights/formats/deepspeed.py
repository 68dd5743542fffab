"""DeepSpeed's saves. Up to ZeRO-2 the module's weights are whole. ZeRO-3 keeps only each rank's flat partition."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.tensor import Chunk, Tensor, TensorLayout, is_index
from tapreport.analyze.weights.tiles import Box, Index
from tapreport.analyze.weights.views import narrowed

from .chunked import add_chunked
from .ranks import first_readable, rank_range, read_ranks
from .torch_save import TorchFile

STATES_FILE = re.compile(
    r"(?P<precision>bf16_)?(?P<zero>zero_pp_rank_(?P<dp>\d{1,9})_)?mp_rank_\d+_(?P<what>model|optim)_states\.pt"
)
# Experts, and the layers of a pipeline, have files of their own.
_LAYER_FILE = re.compile(r"layer_\d+[-_].*model(_\d+-model)?_states\.pt")


def read_deepspeed(weights: Weights, names: list[str]) -> None:
    matches = list(filter(None, map(STATES_FILE.fullmatch, names)))
    models = [match for match in matches if match["what"] == "model"]
    optimizers = [match for match in matches if match["what"] == "optim" and match["zero"]]
    settings = first_readable(weights, (match[0] for match in models))
    optimizer = first_readable(weights, (match[0] for match in optimizers))
    highest = max(int(match["dp"] or 0) for match in matches)
    dp = rank_range(weights, _partitions(optimizer) or settings.entry("dp_world_size") or highest + 1)
    mp = rank_range(weights, settings.entry("mp_world_size"))
    ranks = rank_range(weights, len(dp) * len(mp))
    stems = [f"zero_pp_rank_{rank % len(dp)}_mp_rank_{rank // len(dp):02}" for rank in ranks]
    is_bf16 = any(match["precision"] for match in optimizers) if optimizers else _is_bf16(settings)
    partitions = [f"{'bf16_' * is_bf16}{stem}_optim_states.pt" for stem in stems]
    if any(match["zero"] for match in models) or any(".fp32_flat_groups." in t.name for t in optimizer.tensors):
        if len(mp) > 1:
            raise InputError(f"{weights.shown} is DeepSpeed ZeRO-3 with tensor parallelism, which is not supported")
        weights.format = "DeepSpeed ZeRO-3"
        if files := list(read_ranks(weights, [*(f"{stem}_model_states.pt" for stem in stems), *partitions]).values()):
            _gather(weights, files[: len(dp)], files[len(dp) :])
        return
    weights.format = "DeepSpeed"
    weights.companions = partitions if optimizers else []
    wanted = {*(f"mp_rank_{rank:02}_model_states.pt" for rank in mp), *(match[0] for match in models)}
    layers = list(filter(_LAYER_FILE.fullmatch, names))
    weights.is_sliced = len(wanted) > 1 or any("-model_" in name for name in layers)
    weights.is_whole = not (layers or weights.is_sliced)
    for name, file in read_ranks(weights, sorted(wanted) + layers).items():
        for tensor in file.tensors:
            weights.add(replace(tensor, path=(name, *tensor.path)) if weights.is_sliced else tensor)


def _partitions(optimizer: TorchFile) -> Any:
    state = optimizer.entry("optimizer_state_dict")
    stated = state.get("partition_count") if isinstance(state, dict) else None
    return max(stated, default=None) if isinstance(stated, list) and is_index(stated) else stated


def _is_bf16(settings: TorchFile) -> bool:
    match settings.entry("ds_config"):
        case {"bf16": {"enabled": True}} | {"bfloat16": {"enabled": True}}:
            return True
    return False


def _gather(weights: Weights, models: list[TorchFile], optimizers: list[TorchFile]) -> None:
    """Each parameter is padded to a multiple of the ranks, and each rank has one run of it."""
    first, flat = models[0], "optimizer_state_dict.fp32_flat_groups."
    groups = [[t for t in rank.tensors if t.name.startswith(flat) and len(t.words) == 1] for rank in optimizers]
    listed = first.entry("param_shapes")
    trained = [pair for group in (listed if isinstance(listed, list) else [listed]) for pair in _shapes(group)]
    at = 0
    for name, shape in trained:
        length = -(-math.prod(shape) // len(groups))
        _add(weights, name, shape, [run for rank in groups for run in _runs(rank, at, at + length)])
        at += length
    if any(sum(group.elements for group in rank) != at for rank in groups):
        message = f"The parameters need {at:,} values on each rank, and a rank's partition has another number."
        weights.findings.append(fault("incomplete_tensor", "the partitions do not fit the parameters", message))
    by_name = [{tensor.path: tensor for tensor in rank.tensors} for rank in models]
    for name, shape in _shapes(first.entry("frozen_param_shapes")):
        fragments = (rank.get(("frozen_param_fragments", name)) for rank in by_name)
        _add(weights, name, shape, [fragment for fragment in fragments if fragment and len(fragment.words) == 1])
    shared = first.entry("shared_params")
    for tensor in first.tensors:
        name = tensor.name.removeprefix("module.")
        if tensor.path[0] != "module" or name in weights.tensors:
            continue
        source = shared.get(name) if isinstance(shared, dict) else None
        if isinstance(source, str) and source in weights.tensors:
            weights.add(replace(weights.tensors[source], path=(name,)))
        else:  # a buffer, unless it is a placeholder
            why = "no rank's partition holds it" if tensor.words == (0,) else None
            weights.add(replace(tensor, path=(name,), unreadable=why))
    for tensor in (t for rank in optimizers for t in rank.tensors if t.words and not t.name.startswith(flat)):
        weights.add_rank_part(tensor)


def _shapes(listed: Any) -> list[tuple[str, Index]]:
    items = listed.items() if isinstance(listed, dict) else ()
    return [(str(name), tuple(shape)) for name, shape in items if is_index(shape)]


def _runs(groups: list[Tensor], start: int, stop: int) -> Iterator[Tensor]:
    """torch.cat(groups)[start:stop], in pieces."""
    for group in groups:
        if max(start, 0) < min(stop, group.elements):
            yield narrowed(group, max(start, 0), min(stop, group.elements))
        start, stop = start - group.elements, stop - group.elements


def _add(weights: Weights, name: str, shape: Index, runs: list[Tensor]) -> None:
    chunks, at = [], 0
    runs = [run for run in runs if run.chunks and run.dtype == runs[0].dtype]
    for run in runs:
        for start, box in _boxes(shape, at, min(at + run.elements, math.prod(shape))):
            chunks.append(Chunk(box, run.chunks[0].file, partial(_locate, run, start - at, shape)))
        at += run.elements
    if runs:
        add_chunked(weights, Tensor((name,), runs[0].dtype, shape, tuple(chunks), storage=name), runs[0].chunks[0].file)
    elif math.prod(shape):
        message = f"No rank holds any part of {name}."
        weights.findings.append(fault("missing_tensor", f"{name} is missing", message, tensor=name))


def _locate(run: Tensor, skipped: int, shape: Index) -> TensorLayout:
    layout = run.chunks[0].locate().moved((skipped,))
    return TensorLayout.dense(layout.file, layout.offset, shape, run.dtype)


def _boxes(shape: Index, start: int, stop: int) -> Iterator[tuple[int, Box]]:
    """The boxes that make up a range of a row-major tensor, each with its first flat index."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not shape and start < stop:
        yield 0, Box((), ())
    while shape and start < stop:
        index = tuple(start // step % length for step, length in zip(steps, shape, strict=True))
        axis = next(axis for axis, step in enumerate(steps) if start % step == 0 and stop - start >= step)
        length = min(shape[axis] - index[axis], (stop - start) // steps[axis])
        yield start, Box(index, (*(1,) * axis, length, *shape[axis + 1 :]))
        start += length * steps[axis]
