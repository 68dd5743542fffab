"""Holds the shapes in a layer to the config's sizes, where the names are those that most architectures use."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import listed
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.config import ModelConfig
from tapreport.analyze.weights.names import unnumbered
from tapreport.analyze.weights.tiles import Index

from .outline import Stack
from .sizes import AxisSize, axis_sizes

_ATTENTION, _MLP = r"(self_attn|attention)\.", r"(mlp|feed_forward)\."
_EXPERT = r"\w+\.experts\.\*\."
# Each name, less its numbers, and the size of each axis.
_RULES = [
    (r"(input_layernorm|post_attention_layernorm|(attention|ffn)_norm|ln_[12])\.weight", "hidden"),
    (_ATTENTION + r"(q_proj|wq)\.weight", "queries hidden"),
    (_ATTENTION + r"([kv]_proj|w[kv])\.weight", "keys hidden"),
    (_ATTENTION + r"q_proj\.bias", "queries"),
    (_ATTENTION + r"[kv]_proj\.bias", "keys"),
    (_ATTENTION + r"(o_proj|out_proj|dense|wo)\.weight", "hidden values"),
    (r"self_attn\.qkv_proj\.weight", "qkv hidden"),
    (r"self_attn\.q_a_proj\.weight", "q_latent hidden"),
    (r"self_attn\.kv_a_proj_with_mqa\.weight", "kv_latent_rope hidden"),
    (r"self_attn\.kv_b_proj\.weight", "latent_kv kv_latent"),
    (r"linear_attn\.in_proj_\w+\.weight|\w+\.(query_key_value|dense_h_to_4h)\.weight", "any hidden"),
    (r"layer\.\*\.\w+\.([qkv]|wi\w*)\.weight|attn\.(qkv|[qkv]_proj)\.weight", "any hidden"),
    (r"layer\.\*\.\w+\.w?o\.weight|\w+\.shared_experts?\.down_proj\.weight", "hidden any"),
    (r"\w+\.shared_experts?\.(gate|up)_proj\.weight", "any hidden"),
    (r"mlp\.(c_fc|c_proj|dense_4h_to_h)\.weight", "gpt gpt"),
    (r"(linear_attn|mamba|mixer)\.out_proj\.weight|attn\.c_proj\.weight", "hidden any"),
    (r"attention\.self\.(query|key|value)\.weight", "any inner"),
    (_MLP + r"(gate_proj|up_proj|w[13]|fc1)\.weight|fc1\.weight", "mlp hidden"),
    (r"intermediate\.dense\.weight", "mlp inner"),
    (r"output\.dense\.weight", "inner mlp"),
    (_MLP + r"fc2\.weight", "hidden any"),
    (_MLP + r"(down_proj|w2)\.weight|fc2\.weight", "hidden mlp"),
    (_MLP + r"gate_up_proj\.weight", "two_mlp hidden"),
    (_EXPERT + r"(gate_proj|up_proj|w[13])\.weight", "expert inner"),
    (_EXPERT + r"(down_proj|w2)\.weight", "inner expert"),
    (r"\w+\.experts\.gate_up_proj|\w+\.input_linear\.weight", "any two_expert inner"),
    (r"\w+\.experts\.down_proj|\w+\.output_linear\.weight", "any inner expert"),
    (r"(mlp|block_sparse_moe)\.(gate|router)\.weight", "router router"),
]


def check_shapes(stack: Stack, model: ModelConfig) -> tuple[list[Finding], int]:
    """Also how many tensors were held to a size. A tower uses its settings too freely, and is held only to itself."""
    is_described = stack.is_main or "vision_config" not in model.values
    sizes, checked = axis_sizes(stack.config if is_described else ModelConfig()), 0
    if "keys" in sizes and any("self_attn.out_proj.weight" in layer for layer in stack.layers.values()):
        # Models with this name are mostly older than grouped queries, and ignore a setting for them.
        sizes["keys"] = replace(sizes["keys"], allowed=sizes["keys"].allowed | sizes["values"].allowed)
    families: dict[str, dict[str, Index]] = {}
    for number, layer in stack.counted.items():
        for name, shape in layer.items():
            if shape:
                families.setdefault(unnumbered(name), {})[f"{stack.name}.{number}.{name}"] = shape
    findings, misfits = list[Finding](), dict[str, list[AxisSize]]()
    for family, shapes in families.items():
        rule = next((axes for pattern, axes in _RULES if re.fullmatch(pattern, family)), "")
        axes = [sizes.get(axis, AxisSize(frozenset())) for axis in rule.split()]
        checked += len(shapes) if any(axis.allowed for axis in axes) else 0
        broken = {shape: _misfits(shape, axes) for shape in set(shapes.values())}
        misfits |= {name: broken[shape] for name, shape in shapes.items() if broken[shape]}
        findings += () if any(broken.values()) else _odd_one(shapes, stack)
    excused = _with_own_heads(stack, [name for name, axes in misfits.items() if sizes["hidden"] not in axes])
    for shapes in families.values():
        if wrong := [name for name in shapes if name in misfits and name not in excused]:
            finding = _finding(wrong, shapes[wrong[0]], misfits[wrong[0]], stack.config)
            if model.has_own_code and len(set(shapes.values())) == 1 and sizes["hidden"] not in misfits[wrong[0]]:
                message = f"{finding.message} The model has code of its own, which may read its config otherwise."
                finding = replace(finding, severity="note", message=message)
            findings.append(finding)
    return findings, checked - len(excused)


def _with_own_heads(stack: Stack, misfits: list[str]) -> set[str]:
    """Every layer of one type may have other heads than the config states, if the layers of another type have those."""
    types, by_layer = stack.config.text.get("layer_types"), dict[int, list[str]]()
    for name in misfits:
        number, _, rest = name.removeprefix(f"{stack.name}.").partition(".")
        if re.match(_ATTENTION, rest):
            by_layer.setdefault(int(number), []).append(name)
    if not isinstance(types, list) or not by_layer or any(len(names) < 2 for names in by_layer.values()):
        return set()
    attending = [number for number, layer in stack.counted.items() if any(re.match(_ATTENTION, name) for name in layer)]
    odd, others = ({str(types[n : n + 1]) for n in attending if (n in by_layer) == side} for side in (True, False))
    return {name for names in by_layer.values() for name in names} if others and odd.isdisjoint(others) else set()


def _misfits(shape: Index, axes: list[AxisSize]) -> list[AxisSize]:
    if len(shape) != len(axes):
        return [axis for axis in axes if axis.allowed] if len(shape) < len(axes) < 3 else []
    # Some models store their fused experts transposed.
    orders = [shape, (shape[0], shape[2], shape[1])] if len(shape) == 3 else [shape]
    found = [
        [a for a, size in zip(axes, order, strict=True) if a.allowed and size not in a.allowed] for order in orders
    ]
    return min(found, key=len)


def _finding(names: list[str], shape: Index, broken: list[AxisSize], config: ModelConfig) -> Finding:
    keys = dict.fromkeys(key for axis in broken for key in axis.keys if key in config.text)
    stated = listed(f"{key} is {config.text[key]}" for key in keys)
    message = f"{stated} in {config.file}, which does not fit {{}}. The first has shape {list(shape)}."
    return weights_finding(names, "wrong_shape", "fault", f"{names[0]} does not fit {config.file}", message)


def _odd_one(shapes: dict[str, Index], stack: Stack) -> Iterator[Finding]:
    """One layer's tensor, where all the others agree, and the config does not tell the layers apart by their sizes."""
    counts = Counter(shapes.values()).most_common()
    if len(counts) != 2 or counts[1][1] != 1 or counts[0][1] != len(stack.counted) - 1 or _sizes_vary(stack):
        return
    odd = next(name for name, shape in shapes.items() if shape == counts[1][0])
    # Of two layers, the one with fewer values is the likelier to be cut.
    if counts[0][1] == 1 and math.prod(counts[0][0]) < math.prod(counts[1][0]):
        odd, counts = next(name for name in shapes if name != odd), counts[::-1]
    message = f"{{}} has shape {list(counts[1][0])}, and in every other layer {list(counts[0][0])}."
    yield weights_finding([odd], "wrong_shape", "fault", f"{odd} has another shape", message)


def _sizes_vary(stack: Stack) -> bool:
    settings = stack.config.text
    lists = [value for value in settings.values() if isinstance(value, list) and len(value) == stack.count]
    is_set_apart = any(
        re.search("per_layer|dense|shared_layers|global_|swa_|_mlp$|^input_size", key) for key in settings
    )
    return is_set_apart or any(item != its[0] for its in lists for item in its)
