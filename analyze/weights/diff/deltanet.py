"""Megatron's Gated DeltaNet. Its input projection holds q, k, v, z, beta and alpha, one after another."""

import re

from tapreport.analyze.weights.config import is_size
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.views import interleaved, joined, split

from .qkv import MOST_GROUPS, UnmappedError
from .sides import WeightsSide

_SECTIONS = {"in_proj": ("query", "key", "value", "z", "beta", "alpha"), "conv1d": ("query", "key", "value")}
_FIRST_SECTION = re.compile(r"(?P<whole>.*\.self_attention\.(?P<module>in_proj|conv1d)\.(weight|bias))\.query")


def join_sections(side: WeightsSide) -> None:
    """A distributed checkpoint saves each section as a tensor."""
    for match in list(filter(None, map(_FIRST_SECTION.fullmatch, side.tensors))):
        names = [f"{match['whole']}.{section}" for section in _SECTIONS[match["module"]]]
        if all(name in side.tensors and side.tensors[name].words for name in names):
            side.tensors[match["whole"]] = joined([side.tensors.pop(name) for name in names])


def split_in_proj(mixer: str, ours: WeightsSide, theirs: WeightsSide, by_head: bool) -> dict[str, Tensor]:
    """By Hugging Face's names. Qwen3-Next groups the sections `by_head`, and Qwen3.5 does not."""
    fused, output, decay = (
        ours.tensors.get(f"{mixer}.{name}") for name in ("in_proj.weight", "out_proj.weight", "A_log")
    )
    if not (fused and output and output.words and decay):
        raise UnmappedError("its layer lacks the out_proj and A_log that give its sections' sizes")
    values, heads = output.shape[-1], decay.elements
    keys, odd = divmod(fused.words[0] - 2 * values - 2 * heads, 2)
    if odd or keys <= 0:
        raise UnmappedError(f"its {fused.words[0]} rows do not split into q, k, v, z, beta and alpha")
    q, k, v, z, beta, alpha = split(fused, [keys, keys, values, values, heads, heads])
    if not by_head:
        return {"in_proj_qkv": joined([q, k, v]), "in_proj_z": z, "in_proj_b": beta, "in_proj_a": alpha}
    groups = ours.weights.megatron_args.get(key := "linear_num_key_heads") or theirs.weights.config.size(key)
    if not is_size(groups) or groups > MOST_GROUPS or any(size % groups for size in (keys, values, heads)):
        raise UnmappedError(f"neither common.pt nor a config.json gives a {key} that fits it")
    return {"in_proj_qkvz": interleaved([q, k, v, z], groups), "in_proj_ba": interleaved([beta, alpha], groups)}
