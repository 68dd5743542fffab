"""Presents Meta's Llama layout, which Mistral and torchtitan keep, as Hugging Face lays it out."""

import re

from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.views import MOST_STACKED, every_other, interleaved, unstacked

from .qkv import MOST_GROUPS, UnmappedError
from .renames import Renames
from .sides import WeightsSide, strip

LLAMA_LAYOUT = "Meta's Llama layout"
_SIGNATURE = re.compile(r"(?P<prefix>(\w+\.)*?)layers\.\d+\.attention\.(wq|wkv_a\w*)\.weight")
_TOP = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_MODULES = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    **{f"attention.{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    "feed_forward.gate": "mlp.gate",
    "moe.router.gate": "mlp.gate",
}
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_MLP = re.compile(r"(feed_forward|moe)(?P<within>\.experts\.\d+|\.shared_experts|)\.(?P<projection>w[123])")
_STACKED_EXPERTS = re.compile(r"(layers\.\d+\.moe\.experts)\.(w[123])")
_NAME = re.compile(r"(layers\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<leaf>weight|bias)")


def llama_prefix(side: WeightsSide) -> str | None:
    """What comes before its names, if it has this layout."""
    return next((match["prefix"] for match in map(_SIGNATURE.fullmatch, side.tensors) if match), None)


def translate_llama(side: WeightsSide, other: WeightsSide, renames: Renames) -> None:
    side.layout = LLAMA_LAYOUT
    strip(side, llama_prefix(side) or "")
    for name, tensor in list(side.tensors.items()):
        if (match := _STACKED_EXPERTS.fullmatch(name)) and len(tensor.words) == 3 and tensor.words[0] <= MOST_STACKED:
            parts = unstacked(side.tensors.pop(name))
            side.tensors |= {f"{match[1]}.{number}.{match[2]}.weight": part for number, part in enumerate(parts)}
    # Qwen3, which has these norms, and Llama 4 rotate the same pairs in both layouts.
    same_order = any(".q_norm." in name for name in side.tensors) or other.weights.config.model_type.startswith(
        "llama4"
    )
    translated = {}
    for name, tensor in side.tensors.items():
        try:
            new = name if name in side.outside or renames(name) in other.tensors else _renamed(name)
            if new != name and re.search(r"\.[qk]_proj\.", new) and not same_order:
                side.naive[new], tensor = tensor, _in_halves(tensor, side, other)
            translated[new] = tensor
        except UnmappedError as why:
            side.leave_unmapped(name, str(why))
    side.tensors = translated


def _renamed(name: str) -> str:
    match = _NAME.fullmatch(name)
    if match and not match["layer"] and match["module"] in _TOP:
        return f"{_TOP[match['module']]}.{match['leaf']}"
    if match and match["layer"]:
        mlp = _MLP.fullmatch(match["module"])
        if module := f"mlp{mlp['within']}.{_PROJECTIONS[mlp['projection']]}" if mlp else _MODULES.get(match["module"]):
            return f"model.layers.{match['layer']}.{module}.{match['leaf']}"
    raise UnmappedError("its Hugging Face name is not known")


def _in_halves(tensor: Tensor, side: WeightsSide, other: WeightsSide) -> Tensor:
    """Here a head's rotary pairs are neighbours. Hugging Face has the first of each pair, then the second."""
    if not (head := other.weights.config.head_dim or side.weights.config.head_dim):
        raise UnmappedError("neither a config.json nor a params.json gives the size of a head")
    heads, rest = divmod(tensor.words[0] if tensor.words else 0, head)
    if rest or head % 2 or not 0 < heads <= MOST_GROUPS:
        raise UnmappedError(f"its rows do not split into heads of {head}")
    return interleaved([every_other(tensor, 0), every_other(tensor, 1)], heads)
