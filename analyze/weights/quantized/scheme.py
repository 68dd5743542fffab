"""What a `quantization_config` promises of the weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tapreport.analyze.weights.config import is_size
from tapreport.analyze.weights.inventory import Weights

from .parts import Packing

# The rows and columns that share a scale. 0 is the whole axis.
Block = tuple[int, int]
PER_TENSOR, PER_CHANNEL = (0, 0), (1, 0)

# Where older tools put it. vLLM reads these too.
_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "llm_int8_skip_modules")
_PACKINGS: dict[str, tuple[Packing, ...]] = {
    "fp8": ("none", "fp4"),
    "fbgemm_fp8": ("none",),
    "mxfp4": ("fp4", "fp4_blocks"),
    "gptq": ("gptq",),
    "awq": ("awq",),
    "bitsandbytes": ("none", "bnb4"),
    "compressed-tensors": ("none", "fp4", "int32"),
    "modelopt": ("none", "fp4"),
}


@dataclass(frozen=True)
class Scheme:
    method: str
    packings: tuple[Packing, ...] = ()  # none for a method that is not known here
    bits: int | None = None  # if all weights have the same
    blocks: tuple[Block, ...] = ()  # any of which a weight may have. None if they are not stated.
    required: tuple[tuple[str, ...], ...] = ()  # the parts of every weight, each with its other names
    ignored: tuple[str, ...] = ()  # modules, as names or patterns
    is_uniform: bool = True  # whether all quantized modules get the same treatment
    covers_all: bool = False  # whether every linear module is quantized, unless it is ignored
    is_compressed: bool = True  # whether the weights are stored quantized
    zero_offset: int = 0  # GPTQ's first format stores each zero point less one

    def may_ignore(self, module: str) -> bool:
        """A pattern is not run, as it may come from anyone: it counts if one of its words is in the name."""
        words = set(re.findall(r"[A-Za-z]\w+", module)) - {"model", "layers"}
        for entry in self.ignored:
            if entry.startswith("re:") or "*" in entry:
                own = set(re.findall(r"[A-Za-z]\w+", entry.removeprefix("re:"))) - {"model", "layers"}
                if not own or any(part in word for part in own for word in words):
                    return True
            elif _tail(entry) in module:
                return True
        return False


def _tail(name: str) -> str:
    """Multimodal models are saved under other prefixes than they have in memory."""
    return name[max(0, name.find("layers.")) :]


def read_scheme(weights: Weights) -> Scheme | None:
    for key in ("quantization_config", "compression_config", "quantization"):
        stated = weights.config.values.get(key) or weights.config.text.get(key)
        if stated and isinstance(stated, dict):
            return _scheme(stated, "bitsandbytes" if "load_in_8bit" in stated else "")
    for name, method in _FILES.items():
        if stated := weights.settings(name).values:
            return _scheme(stated["quantization"] if isinstance(stated.get("quantization"), dict) else stated, method)
    return None


def _scheme(stated: dict[str, Any], default: str) -> Scheme:
    method = str(stated.get("quant_method") or default).lower()
    lists = [stated[key] for key in _IGNORE_KEYS if isinstance(stated.get(key), list)]
    scheme = Scheme(method, _PACKINGS.get(method, ()), ignored=tuple(str(name) for names in lists for name in names))
    if method == "fp8":
        block = _block(stated.get("weight_block_size"))
        is_static = stated.get("activation_scheme") == "static"
        return replace(
            scheme,
            blocks=(block,) if block else (PER_TENSOR, PER_CHANNEL),
            required=(("input_scale", "activation_scale", "qscale_act"),) * is_static,
            covers_all=not stated.get("modules_to_convert"),
            is_compressed=not stated.get("dequantize"),
        )
    if method in ("gptq", "awq"):
        return _packed(stated, scheme)
    if method == "compressed-tensors":
        return _compressed_tensors(stated, scheme)
    if method == "modelopt":
        algorithm = str(stated.get("quant_algo"))
        required = {"FP8": (("input_scale",),), "NVFP4": (("weight_scale_2",),)}.get(algorithm, ())
        return replace(scheme, required=required, is_uniform=bool(required), is_compressed=algorithm != "None")
    if method == "bitsandbytes" and stated.get("load_in_4bit"):
        return replace(scheme, packings=("bnb4",), required=(("quant_state",), ("quant_map",)))
    return replace(scheme, is_compressed=not stated.get("dequantize"))


def _packed(stated: dict[str, Any], scheme: Scheme) -> Scheme:
    form = str(stated.get("checkpoint_format") or stated.get("format") or stated.get("version")).lower()
    if any(word in form for word in ("marlin", "gemv", "bitblas", "llm-awq")) or stated.get("is_marlin_format"):
        return replace(scheme, packings=())
    scheme = replace(scheme, zero_offset=int(scheme.method == "gptq" and form != "gptq_v2"))
    if stated.get("dynamic") or stated.get("extra_config"):
        return replace(scheme, is_uniform=False)
    bits, group = stated.get("bits", stated.get("w_bit")), stated.get("group_size", stated.get("q_group_size"))
    return replace(
        scheme,
        bits=bits if is_size(bits) else None,
        blocks=((1, group),) if is_size(group) else (PER_CHANNEL,) * (group == -1),
        required=(("qzeros",),) * (stated.get("zero_point") is not False)
        + (("g_idx",),) * bool(stated.get("desc_act")),
    )


def _compressed_tensors(stated: dict[str, Any], scheme: Scheme) -> Scheme:
    listed = stated.get("config_groups")
    groups = list(listed.values()) if isinstance(listed, dict) else []
    if groups and not all(isinstance(group, dict) for group in groups):
        return replace(scheme, packings=())
    groups = [group for group in groups if isinstance(group.get("weights"), dict)]
    form, sparsity = str(stated.get("format")), stated.get("sparsity_config")
    if "marlin" in form or (isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense"):
        return replace(scheme, packings=())
    blocks = [_strategy(group["weights"]) for group in groups]
    bits = {bits if is_size(bits := group["weights"].get("num_bits")) else None for group in groups}
    is_stored = stated.get("quantization_status", "compressed") == "compressed" and form not in ("dense", "fakequant")
    return replace(
        scheme,
        bits=bits.pop() if len(bits) == 1 else None,
        blocks=tuple(filter(None, blocks)) if all(blocks) else (),
        required=tuple(_parts(groups[0])) if len(groups) == 1 else (),
        is_uniform=len(groups) == 1,
        covers_all=len(groups) == 1 and groups[0].get("targets") == ["Linear"],
        is_compressed=bool(groups) and is_stored,
    )


def _strategy(weights: dict[str, Any]) -> Block | None:
    if is_size(group := weights.get("group_size")):
        return 1, group
    named = {"tensor": PER_TENSOR, "channel": PER_CHANNEL}
    return named.get(str(weights.get("strategy"))) or _block(weights.get("block_structure"))


def _block(stated: Any) -> Block | None:
    return (stated[0], stated[1]) if isinstance(stated, list) and list(map(is_size, stated)) == [True, True] else None


def _parts(group: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    if group["weights"].get("strategy") == "tensor_group":
        yield ("weight_global_scale",)
    if group["weights"].get("symmetric") is False:
        yield ("weight_zero_point",)
    inputs = group.get("input_activations")
    if isinstance(inputs, dict) and inputs.get("dynamic") is False:
        yield ("input_scale",)
    if isinstance(inputs, dict) and inputs.get("dynamic") == "local":
        yield ("input_global_scale",)
