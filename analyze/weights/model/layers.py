"""Whether every layer is there, and has what the others have."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.config import is_size
from tapreport.analyze.weights.findings import fault, note

from .experts import EXPERT
from .outline import Outline, Shapes, Stack

MOST_LAYERS = 10_000
_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
# No architecture gives these to some layers of a kind and not to others.
_USUAL = re.compile(
    r"(^|\.)(([qkvo]|qkv|out|in|gate|up|gate_up|down|q_[ab]|kv_b)_proj|[qk]_norm|w[qkvo123]|fc[12]|c_(attn|proj|fc)"
    r"|query|key|value|query_key_value|dense\w*|gate|router|ln_[12]|LayerNorm|(input|post_attention)_layernorm"
    r"|(pre|post)_feedforward_layernorm|(attention|ffn)_norm)\.(weight|bias)$|experts\.\w+_proj$"
)
# The first or the last layer may have other tensors to itself, or do without them, but hardly these.
_COMMON = re.compile(
    r"(proj\w*|fc\w*|linear|conv1d|qkv|_gate|(?<!^attn_)norm\d?|\.([qkvo]|w[io]\w*))\.(weight|bias)$"
    r"|\.(A_log|D|dt_bias|sinks|e_score_correction_bias|\w+_proj_bias)$"
)
_WHOLE, _NORM = re.compile(""), re.compile(r"(\w*norm\w*|ln_\d)\.")
# A module that has everything on the left has everything on the right.
_TOGETHER = [
    ("k_proj.weight v_proj.weight o_proj.weight", "q_proj.weight"),
    ("q_proj.weight v_proj.weight", "k_proj.weight"),
    ("q_proj.weight k_proj.weight o_proj.weight", "v_proj.weight"),
    ("q_proj.weight k_proj.weight v_proj.weight", "o_proj.weight"),
    ("gate_proj.weight up_proj.weight", "down_proj.weight"),
    ("gate_proj.weight down_proj.weight", "up_proj.weight"),
    ("gate_up_proj.weight", "down_proj.weight"),
    ("gate_up_proj", "down_proj"),
    ("k_norm.weight q_proj.weight", "q_norm.weight"),
    ("q_norm.weight k_proj.weight", "k_norm.weight"),
    ("A_log conv1d.weight", "out_proj.weight"),
    ("dt_bias conv1d.weight", "A_log"),
    ("A_log D in_proj.weight", "conv1d.weight"),
    ("in_proj_qkvz.weight", "in_proj_ba.weight conv1d.weight dt_bias norm.weight"),
    ("in_proj_ba.weight", "in_proj_qkvz.weight"),
    ("in_proj_qkv.weight", "in_proj_z.weight in_proj_a.weight in_proj_b.weight conv1d.weight dt_bias norm.weight"),
    ("in_proj_z.weight", "in_proj_qkv.weight"),
    ("kv_a_proj_with_mqa.weight", "o_proj.weight kv_a_layernorm.weight"),
    ("kv_a_layernorm.weight kv_b_proj.weight", "kv_a_proj_with_mqa.weight"),
    ("q_a_proj.weight", "q_b_proj.weight"),
    ("input_linear.weight", "output_linear.weight"),
    ("output_linear.weight", "input_linear.weight"),
    ("q_b_proj.weight kv_b_proj.weight", "q_a_proj.weight"),
]
_PARTNERS = {name for rule in _TOGETHER for names in rule for name in names.split()}
_MAIN_MODULE = re.compile(
    r"(self_attn|self_attention|attn|attention|mlp|feed_forward|block_sparse_moe|\w*norm|ln_\d)\."
)
_SHARES_KV = ("num_kv_shared_layers", "attention_k_eq_v", "use_cla", "kv_reuse_group")


def check_layers(outline: Outline, is_packed: bool) -> Iterator[Finding]:
    """Layers that are packed in an unknown way are only counted."""
    for stack in outline.stacks:
        yield from _count(stack)
        lost: dict[str, list[str]] = {}
        for number, name, why in [] if is_packed else sorted(_lost_tensors(stack, outline.config.has_own_code)):
            lost.setdefault(why, []).append(f"{stack.name}.{number}.{name}")
        for why, names in lost.items():
            title = f"{names[0]} is missing" if len(names) == 1 else f"{count(len(names), 'tensor')} are missing"
            yield weights_finding(names, "missing_tensor", "fault", title, f"There is no {{}}, {why}.")


def _count(stack: Stack) -> Iterator[Finding]:
    config = stack.config
    stated = f"{stack.count_key} is {stack.count:,} in {config.file}"
    if absent := [f"{stack.name}.{n}" for n in range(min(stack.count, MOST_LAYERS)) if n not in stack.layers]:
        title = f"{absent[0]} is missing" if len(absent) == 1 else f"{count(len(absent), 'layer')} are missing"
        message = f"{stated}, and there is no tensor of {listed(absent)}."
        yield fault("missing_layer", title, message, file=config.file, evidence={"layers": absent})
    predicting = max((size for key in _MTP_COUNTS if is_size(size := config.setting(key))), default=0)
    extra = [number for number in sorted(stack.layers) if number >= stack.count + predicting]
    if extra:
        names = [f"{stack.name}.{number}" for number in extra]
        # Serving without multi-token prediction, some configs no longer count its layer.
        is_mtp = all("eh_proj.weight" in stack.layers[number] for number in extra)
        message = f"{stated}, so a loader drops {listed(names)}."
        details: dict[str, Any] = {"file": config.file, "evidence": {"layers": names}}
        yield (note if is_mtp else fault)("extra_layer", f"{count(len(extra), 'layer')} too many", message, **details)


def _lost_tensors(stack: Stack, has_own_code: bool) -> Iterator[tuple[int, str, str]]:
    layers = {number: frozenset(_comparable(layer)) for number, layer in stack.counted.items()}
    kinds = {number: _kind(stack, number) for number in layers}
    shares_kv = any(map(stack.config.text.get, _SHARES_KV))
    is_gated = (
        stack.is_main and stack.config.text.get("hidden_act") == "silu" and "mlp_hidden_act" not in stack.config.text
    )
    variants = Counter((kinds[number], names) for number, names in layers.items())
    lacking = {variant: _against_others(*variant, variants) for variant in variants}
    for number, names in layers.items():
        found = dict.fromkeys(
            _without_partner(names, is_gated) if stack.is_usual and not has_own_code else (),
            "which the rest of its module needs",
        )
        for name in lacking[kinds[number], names]:
            if _USUAL.search(name) or _COMMON.search(name) or 0 < number < stack.count - 1:
                found[name] = "which the other layers have"
        for name, why in found.items():
            if not (shares_kv and re.search(r"\.[kv]_(proj|norm)\.", name)):
                yield number, name, why


def _comparable(layer: Shapes) -> Iterator[str]:
    """The first expert stands for all of them. The scales of the KV cache may be left out."""
    for name in layer:
        if not name.endswith(("_scale", "_zero_point", "_amax")):
            yield f"{expert['experts']}.0.{expert['rest']}" if (expert := EXPERT.fullmatch(name)) else name


def _kind(stack: Stack, number: int) -> str:
    """What the config says of this layer alone. A window does not change its tensors."""
    settings = [value for key, value in stack.config.text.items() if isinstance(value, list) or "pattern" in key]
    own = [value[number] for value in settings if isinstance(value, list | str) and len(value) == stack.count]
    return re.sub(r"(sliding|full|chunked)_attention", "", repr([v for v in own if isinstance(v, str | dict)]))


def _against_others(kind: str, names: frozenset[str], variants: Counter[tuple[str, frozenset[str]]]) -> set[str]:
    """What a layer lacks, where others have all that it has and more: as a whole, in one module, or in its norms."""
    lost = set()
    modules = [re.compile(re.escape(module + ".")) for module in {name.partition(".")[0] for name in names}]
    for scope in (_WHOLE, _NORM, *modules):
        own, having, peers = frozenset(filter(scope.match, names)), Counter[str](), 0
        for (its_kind, its), times in variants.items():
            if own <= its and (its_kind == kind or scope is _NORM):
                having.update(dict.fromkeys(filter(scope.match, its - own), times))
                peers += times
        for name, times in having.items():
            if scope is _NORM:
                is_needed = times == peers - 1 and bool(own and _USUAL.search(name))
            elif _USUAL.search(name):  # a whole module may be an addition to some layers, as cross-attention is
                is_needed = scope is not _WHOLE or bool(_MAIN_MODULE.match(name)) or 2 * times > peers
            else:
                is_lone = scope is not _WHOLE or (_NORM.match(name) and peers == variants.total())
                is_needed = times == peers - 1 and (times > 1 or bool(is_lone and _COMMON.search(name)))
            lost |= {name} if is_needed else set()
    return lost


def _without_partner(names: frozenset[str], is_gated: bool) -> Iterator[str]:
    modules = {name.partition(".")[0] for name in names if not _NORM.match(name)}
    if {"input_layernorm.weight", "post_attention_layernorm.weight"} <= names and modules < {"self_attn", "mlp"}:
        yield from {"self_attn", "mlp"} - modules  # each of the two norms has its module
    for name in names:
        if (
            name.endswith(".bias")
            and (_USUAL.search(name) or _COMMON.search(name))
            and (weight := f"{name[:-4]}weight") not in names
        ):
            yield weight
    for module in {name.removesuffix(".weight").rpartition(".")[0] for name in names}:
        own = {name.removeprefix(f"{module}.") for name in names if name.startswith(f"{module}.")}
        # A weight by a name that is not known here may be the one that seems to be missing.
        has_unknown = any(re.fullmatch(r"(?!\w*norm\.)(out\w+\.)?\w+\.weight", name) for name in own - _PARTNERS)
        for present, needed in _TOGETHER + [("up_proj.weight down_proj.weight", "gate_proj.weight")] * is_gated:
            for name in needed.split() if own.issuperset(present.split()) else ():
                if name not in own and not has_unknown and not (name == "o_proj.weight" and "out_proj.weight" in own):
                    yield f"{module}.{name}"
