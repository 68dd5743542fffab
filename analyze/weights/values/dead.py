"""Weights that were never written: empty tensors, and matrices, experts and norms that are all zeros."""

import math
import re
from collections.abc import Iterator

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import MEGATRON, unnumbered
from tapreport.analyze.weights.roles import training_state
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import TILE_BYTES, Box, Index, tiles
from tapreport.analyze.weights.work import Workers

_WEIGHT = re.compile(
    r"(^|\.)(weight\d*(_packed|_[wv])?|qweight|in_proj_weight|lora_embedding_[AB])$"
    r"|\.experts\.(\w+_proj(_blocks)?|w[123])$|\.in_proj\.weight\.\w+$"
)
_FUSED_EXPERTS = re.compile(r"experts\.|moe\.(input|output)_linear\.|(^|\.)moe\.\w+_proj\.")
_NORM = re.compile(r"(norm\w*|(^|\.)ln_?\w*)\.weight$", re.IGNORECASE)
_LORA_B = re.compile(r"lora[._](B|b|up|embedding_A)\b")
# These start as zeros by design, and stay so until they are trained.
_ZERO_AT_FIRST = re.compile(r"token_type|controlnet|zero_|ada_?(ln|norm)|modulation|adapter", re.IGNORECASE)
_ROUTER = re.compile(r"\.(gate|router)\.weight$")
_GLANCE = 256


def empty_weights(weights: Weights) -> list[Finding]:
    """A model with no shared expert has one of size 0."""
    state = training_state(weights.tensors)
    names = [
        name
        for name, tensor in weights.tensors.items()
        if not tensor.elements and not tensor.unreadable and name not in state and _WEIGHT.search(name)
        if not weights.is_sliced and (tensor.words == (0,) or "shared_" not in name)
    ]
    if not names:
        return []
    first = weights.tensors[names[0]]
    title = f"{first.name} is empty" if len(names) == 1 else f"{count(len(names), 'weight')} are empty"
    message = f"No values are stored for {{}}: the shape is {list(first.shape)}."
    if first.words == (0,):
        message += " DeepSpeed ZeRO-3 leaves that when the weights are saved without being gathered."
    return [weights_finding(names, "empty_weight", "fault", title, message, file=first.file_at())]


def dead_weights(workers: Workers, weights: Weights) -> list[Finding]:
    """A live matrix shows it in its first few values, so this reads little."""
    state, is_megatron = training_state(weights.tensors), any(map(MEGATRON.match, weights.tensors))
    stacks = {
        tensor: _stacked_axes(tensor, is_megatron)
        for name, tensor in weights.tensors.items()
        if tensor.elements > 1 and not tensor.unreadable and name not in state and _WEIGHT.search(name)
    }
    matrices = [t for t, axes in stacks.items() if len(t.words) - axes > 1 and not _NORM.search(t.name)]
    norms = [tensor for tensor in stacks if len(tensor.words) == 1 and _NORM.search(tensor.name)]
    results = workers.each("zeros", matrices + norms, lambda _: 0, lambda t: list(_zero_parts(t, stacks[t])))
    zero = {tensor: parts for tensor, parts in results if isinstance(parts, list) and parts}
    findings, lora, by_design = [], [], []
    alive = {unnumbered(tensor.name) for tensor in matrices + norms if tensor not in zero}
    for tensor in filter(zero.__contains__, matrices):
        is_fresh_router = _ROUTER.search(tensor.name) and unnumbered(tensor.name) not in alive
        if _LORA_B.search(tensor.name):
            lora.append(tensor.name)
        elif is_fresh_router or _ZERO_AT_FIRST.search(tensor.name) or _is_vector(tensor):
            by_design.append(tensor.name)
        else:
            findings.append(_finding(tensor, stacks[tensor], zero[tensor]))
    # A norm that adds 1 to its weight starts as zeros, but then it does in every layer, and so does the final norm.
    alive |= {name.replace("layers.*.input_layernorm.", "norm.") for name in alive}
    findings += [_finding(tensor, 0, [()]) for tensor in norms if tensor in zero and unnumbered(tensor.name) in alive]
    if lora:
        message = "All zeros in {}, so the adapter changes nothing there. That is right only before training."
        findings.append(weights_finding(lora, "untrained_adapter", "note", "lora_B is all zeros", message))
    if by_design:
        title, message = f"{count(len(by_design), 'weight')} of zeros", "All zeros in {}. Some models start them so."
        findings.append(weights_finding(by_design, "zero_weight", "note", title, message))
    return findings


def is_zero(tensor: Tensor, box: Box) -> bool:
    magnitude = (1 << 8 * tensor.dtype.size - 1) - 1
    is_signed = tensor.dtype.kind == "float" and tensor.dtype.lanes == 1 and tensor.dtype.mantissa > 0
    for words in (_GLANCE, TILE_BYTES // tensor.dtype.size):
        for tile in tiles(box.size, [tensor.order], words):
            found = tensor.read(Box(tuple(map(int.__add__, box.start, tile.start)), tile.size))
            if (found & magnitude if is_signed else found.view(np.uint8)).any():
                return False
            if words == _GLANCE:
                break
    return True


def _stacked_axes(tensor: Tensor, is_megatron: bool) -> int:
    """How many of the first axes count layers or experts."""
    if is_megatron and re.search(r"decoder\.layers\.\D", tensor.name):
        return min(len(tensor.words), 1 + (".experts.experts." in tensor.name))
    return int(len(tensor.words) > 2 and bool(_FUSED_EXPERTS.search(tensor.name)))


def _zero_parts(tensor: Tensor, axes: int) -> Iterator[Index]:
    rest = tensor.words[axes:]
    for index in np.ndindex(*tensor.words[:axes]):
        if is_zero(tensor, Box((*index, *(0,) * len(rest)), (*(1,) * axes, *rest))):
            yield index


def _is_vector(tensor: Tensor) -> bool:
    """bitsandbytes stores a whole matrix as one column of bytes."""
    return sum(length > 1 for length in tensor.words) < 2 and not tensor.dtype.is_raw


def _finding(tensor: Tensor, axes: int, parts: list[Index]) -> Finding:
    name = tensor.name
    if len(parts) == math.prod(tensor.words[:axes]):
        message = f"All {tensor.elements:,} values of {name} are zero."
        return fault("zero_weight", f"{name} is all zeros", message, tensor=name, file=tensor.file_at())
    what = "expert" if _FUSED_EXPERTS.search(name) else "layer"
    where = listed(part[0] if axes == 1 else f"{part[1]} of layer {part[0]}" for part in parts)
    message = f"{name} has {count(tensor.words[axes - 1], what)}, and is all zeros for {where}."
    file = tensor.file_at((*parts[0], *(0,) * (len(tensor.words) - axes)))
    title = f"{name} has {count(len(parts), f'dead {what}')}"
    return fault("zero_weight", title, message, tensor=name, file=file, evidence={"indices": parts})
