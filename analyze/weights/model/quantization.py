"""Holds quantized weights to the `quantization_config`, and to each other."""

from collections.abc import Iterator

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import unnumbered
from tapreport.analyze.weights.quantized.parts import QuantizedWeight
from tapreport.analyze.weights.quantized.scheme import PER_TENSOR, Block, Scheme
from tapreport.analyze.weights.tiles import Index

# The kind of finding, its title and its message, each with `{}` for names.
_Problem = tuple[str, str, str]
_MISMATCH = "quantization_mismatch"


def check_quantization(
    weights: Weights, quantized: dict[str, QuantizedWeight], scheme: Scheme | None
) -> tuple[list[Finding], list[Coverage]]:
    if scheme and not scheme.packings:
        reason = f"the layout of {scheme.method or 'this method'!r} is not known"
        return [], [Coverage("quantization", False, reason=reason)]
    if not (quantized or scheme):
        return [], []
    if weights.is_sliced:
        return [], [Coverage("quantization", False, reason="each rank holds what its kernels made of the weights")]
    stored = [weight for weight in quantized.values() if weight.is_compressed]
    problems: dict[_Problem, list[str]] = {}
    for problem, name in _problems(weights, quantized, stored, scheme):
        problems.setdefault(problem, []).append(name)
    findings = [
        weights_finding(names, kind, "fault", title.replace("{}", names[0]), message)
        for (kind, title, message), names in problems.items()
    ]
    detail = f"the scales of {count(len(stored), 'weight')}" + " against the quantization_config" * bool(scheme)
    return findings, [Coverage.of("quantization", len(stored), detail, "no weight is stored quantized")]


def _problems(
    weights: Weights, quantized: dict[str, QuantizedWeight], stored: list[QuantizedWeight], scheme: Scheme | None
) -> Iterator[tuple[_Problem, str]]:
    file, is_whole = weights.config.file, weights.is_whole and not weights.damaged
    scaled = [weight for weight in stored if weight.scale]
    if is_whole and scaled and not scheme and weights.config.values:
        message = f"{file} has no quantization_config, so a loader ignores the scales of {{}}."
        yield from (((_MISMATCH, "quantization_config is missing", message), weight.name) for weight in scaled)
    if is_whole and scheme and scheme.is_compressed and not stored and weights.tensors:
        message = f"The quantization_config says {scheme.method}, but no weight is quantized. Remove it from {{}}."
        yield (_MISMATCH, "quantization_config is stale", message), file
    if is_whole and (scheme or scaled):
        yield from _lost_parts(quantized, stored, scheme)
    if is_whole and scheme and scheme.covers_all:
        families = {unnumbered(weight.name) for weight in scaled}
        message = "The quantization_config does not ignore {}, so a loader expects scales, as other layers have."
        for name in weights.tensors:
            if name not in quantized and unnumbered(name) in families and _is_served(name, weights, scheme):
                yield (_MISMATCH, "{} is not quantized", message), name
    for weight in scaled:
        yield from _against_scheme(weight, scheme or Scheme(""))


def _is_served(name: str, weights: Weights, scheme: Scheme) -> bool:
    """Whether a loader will quantize it. Tools leave the layer for multi-token prediction as it was."""
    number = next((int(part) for part in name.split(".") if part.isdecimal()), 0)
    is_extra = number >= (weights.config.size("num_hidden_layers") or 0)
    return not is_extra and not scheme.may_ignore(name.removesuffix(".weight"))


def _lost_parts(
    quantized: dict[str, QuantizedWeight], stored: list[QuantizedWeight], scheme: Scheme | None
) -> Iterator[tuple[_Problem, str]]:
    for weight in quantized.values():
        if weight.codes is None:
            yield ("missing_tensor", "{} is missing", "There are scales for {}, and no weight."), weight.name
    # What the same weight has in other layers.
    usual: dict[tuple[str, str], set[str]] = {}
    for weight in stored:
        usual.setdefault((unnumbered(weight.name), weight.packing), set()).update(weight.parts)
    scaled = {unnumbered(weight.name) for weight in stored if weight.scale}
    for weight in stored:
        parts = usual[unnumbered(weight.name), weight.packing] if not scheme or scheme.is_uniform else set()
        lost = parts - weight.parts.keys()
        required = scheme.required if scheme and weight.packing in scheme.packings and weight.scale else ()
        lost |= {names[0] for names in required if weight.parts.keys().isdisjoint(names) and lost.isdisjoint(names)}
        if weight.scale is None and not lost and (scheme or unnumbered(weight.name) in scaled):
            lost = {"scale"}
        if lost:
            what = listed(sorted(lost))
            yield ("missing_scale", f"{{}} has no {what}", f"There is no {what} for the quantized {{}}."), weight.module


def _against_scheme(weight: QuantizedWeight, scheme: Scheme) -> Iterator[tuple[_Problem, str]]:
    scale, packing, shape = weight.scale, weight.packing, weight.shape(scheme.bits)
    if packing == "unknown" or scale is None:
        return
    if scheme.packings and packing not in scheme.packings:
        message = f"The quantization_config says {scheme.method}, which does not store weights as {{}} is stored."
        yield (_MISMATCH, f"{{}} is not stored as {scheme.method}", message), weight.module
    elif weight.module in scheme.ignored:
        message = "The quantization_config ignores {}, so a loader drops the scales."
        yield (_MISMATCH, "{} is quantized but ignored", message), weight.module
    elif shape and (blocks := _blocks(weight, scheme)):
        found = scale.shape[::-1] if packing in ("gptq", "awq") else scale.shape
        if not any(_fits(found, shape, block, weight.name) for block in blocks):
            needed = _grid(shape, blocks[0])[:: -1 if packing in ("gptq", "awq") else 1]
            message = (
                f"A weight of shape {list(shape)} needs scales of shape {list(needed)} by its format and "
                f"quantization_config, and they are {list(scale.shape)} in {{}}."
            )
            yield ("bad_scale", "{} has the wrong shape", message), scale.name


def _blocks(weight: QuantizedWeight, scheme: Scheme) -> tuple[Block, ...]:
    if weight.scale and weight.packing.startswith("fp4"):  # NVFP4 has fp8 scales, and MXFP4 exponents
        return ((1, 16),) if weight.scale.dtype.mantissa else ((1, 32),)
    return ((1, 0),) if "SCB" in weight.parts else scheme.blocks


def _grid(shape: Index, block: Block) -> Index:
    return (*shape[:-2], *(-(-length // size) if size else 1 for length, size in zip(shape[-2:], block, strict=True)))


def _fits(found: Index, shape: Index, block: Block, name: str) -> bool:
    needed = _grid(shape, block)
    lengths, wanted = ([length for length in its if length != 1] for its in (found, needed))
    if lengths == wanted or (len(shape) > 2 and sorted(lengths) == sorted(wanted)):
        return True
    if len(shape) > 2 and not block[1]:  # fused experts may be transposed, or share one scale
        return lengths in ([], [shape[0], shape[-1]], [shape[0], 2])
    # Each part of a fused weight may have blocks of its own.
    is_fused = "qkv" in name or "gate_up" in name
    if block == PER_TENSOR:
        return is_fused and lengths in ([2], [3])
    return (
        is_fused and block[0] > 1 and len(found) == len(needed) and found[-1] == needed[-1] and found[-2] > needed[-2]
    )
