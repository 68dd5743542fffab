"""Finds the tensors that together make one quantized weight."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import Index

Packing = Literal[
    "none",  # fp8 or int8, a value to a byte
    "fp4",  # two values to a byte
    "fp4_blocks",  # the same, with an axis for the groups
    "int32",  # compressed-tensors
    "gptq",
    "awq",
    "bnb4",
    "unknown",
]

_CODES = ("weight_packed", "qweight", "blocks", "weight")
_SCALES = ("weight_scale_inv", "weight_scale", "scale_inv", "scales", "scale", "SCB", "qscale_weight", "absmax")
# For the whole tensor, or for its input.
_FACTORS = (
    "weight_global_scale", "weight_scale_2", "input_global_scale", "input_scale", "activation_scale", "qscale_act",
)  # fmt: skip
_OTHERS = (
    "weight_zero_point", "input_zero_point", "qzeros", "biases", "weight_g_idx", "g_idx", "weight_shape",
    "weight_format", "quant_map", "nested_absmax", "nested_quant_map", "quant_state",
)  # fmt: skip
_LEAVES = "|".join((*_CODES, *_SCALES, *_FACTORS, *_OTHERS))
_OF_FUSED = re.compile(rf"(?P<weight>.*\.experts\.\w+_proj)(_(?P<leaf>{_LEAVES}))?")
_OF_MODULE = re.compile(rf"(?P<module>.+?)(\.weight)?\.(?P<leaf>{_LEAVES})(\.bitsandbytes__\w+)?")
# No module that is not quantized has these.
_TELLING = frozenset({"weight_packed", "qweight", "weight_scale_inv", "weight_scale", "scale_inv", "SCB", "absmax"})


@dataclass(frozen=True)
class QuantizedWeight:
    name: str  # as it is called when it is not quantized
    parts: dict[str, Tensor]  # by the end of their names
    keys: tuple[str, ...]  # their whole names

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def codes(self) -> Tensor | None:
        return next((self.parts[leaf] for leaf in _CODES if leaf in self.parts), None)

    @property
    def scale(self) -> Tensor | None:
        return next((self.parts[leaf] for leaf in _SCALES if leaf in self.parts), None)

    @property
    def is_compressed(self) -> bool:
        """If not, it is a float weight that has scales beside it."""
        return self.codes is not None and (self.codes.dtype.is_raw or "absmax" in self.parts)

    @property
    def packing(self) -> Packing:
        codes, scale = self.codes, self.scale
        if "absmax" in self.parts or "quant_state" in self.parts:
            return "bnb4"
        if codes is None or len(codes.words) < 2:
            return "unknown"
        if "blocks" in self.parts:
            return "fp4_blocks" if len(codes.words) > 2 and codes.dtype.size == 1 else "unknown"
        if "qweight" in self.parts:
            if codes.dtype.name != "int32" or scale is None or not len(scale.words) == len(codes.words) == 2:
                return "unknown"
            return "gptq" if scale.words[1] == codes.words[1] or "g_idx" in self.parts else "awq"
        if codes.dtype.name == "int32":
            return "int32" if "weight_packed" in self.parts else "unknown"
        if codes.dtype.kind == "float":
            return "none" if codes.dtype.lanes == 1 else "fp4"
        if codes.dtype.size == 1 and scale and scale.dtype.size == 1:
            return "fp4"
        return "none" if codes.dtype.name == "int8" else "unknown"

    def shape(self, bits: int | None) -> Index | None:
        """Of the weight that it stands for. Words of 32 bits need `bits` to tell."""
        words, packing = self.codes.words if self.codes else (), self.packing
        if packing == "none":
            return words
        if packing == "fp4":
            return (*words[:-1], 2 * words[-1])
        if packing == "fp4_blocks":
            return (*words[:-2], 2 * words[-2] * words[-1])
        if bits and packing == "int32":
            return (*words[:-1], words[-1] * 32 // bits)
        if bits and packing == "gptq":
            return words[1], words[0] * 32 // bits
        return (words[1] * 32 // bits, words[0]) if bits and packing == "awq" else None


def quantized_weights(tensors: Mapping[str, Tensor]) -> dict[str, QuantizedWeight]:
    groups: dict[str, dict[str, str]] = {}
    for key in tensors:
        if match := _OF_FUSED.fullmatch(key) or _OF_MODULE.fullmatch(key):
            name = match["weight"] if match.re is _OF_FUSED else f"{match['module']}.weight"
            groups.setdefault(name, {})[match["leaf"] or "weight"] = key
    found = {}
    for name, keys in groups.items():
        weight = QuantizedWeight(name, {leaf: tensors[key] for leaf, key in keys.items()}, tuple(keys.values()))
        is_narrow = weight.codes is not None and weight.codes.dtype.is_raw and len(weight.codes.words) > 1
        if is_narrow or not _TELLING.isdisjoint(keys) or "qzeros" in keys:
            found[name] = weight
    return found


def scales_of(tensors: Mapping[str, Tensor]) -> dict[str, QuantizedWeight | None]:
    """Every scale. One that has a value for each group of a weight comes with that weight."""
    found: dict[str, QuantizedWeight | None] = {
        name: None for name in tensors if name.rpartition(".")[2] in ("k_scale", "v_scale")
    }
    for weight in quantized_weights(tensors).values():
        for (leaf, part), key in zip(weight.parts.items(), weight.keys, strict=True):
            if part is weight.scale or leaf in _FACTORS:
                found[key] = weight if part is weight.scale else None
    return found
