"""Presents Megatron's tensors as the Hugging Face model on the other side lays them out."""

import re
from collections.abc import Iterator

from tapreport.analyze.weights.names import MEGATRON
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.views import MOST_STACKED, joined, narrowed, stacked, transposed, unstacked

from .deltanet import join_sections, split_in_proj
from .megatron_names import LAYER, renamed, spellings
from .qkv import UnmappedError, split_qkv
from .renames import Renames
from .sides import MEGATRON_LAYOUT, WeightsSide, strip
from .spellings import text_model_name

_STACKED_LAYERS = re.compile(r"(decoder\.layers\.)(\D.*)")
_STACKED_EXPERTS = re.compile(r"(.*\.mlp\.experts\.experts\.)(linear_fc.*)")
_ONE_EXPERT = [
    re.compile(r"(?P<mlp>.*\.mlp)\.experts\.(local_)?experts\.(?P<expert>\d+)\.(?P<rest>.*)"),
    re.compile(r"(?P<mlp>.*\.mlp)\.experts\.(?P<rest>linear_fc\d\.(weight|bias))(?P<expert>\d+)"),
]
_MLP = re.compile(r"(?P<mlp>mlp(\.shared_experts|\.experts\.\d+)?)\.linear_fc(?P<fc>[12])\.(?P<leaf>weight|bias)")
_FUSED_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.gate_up_proj")


def recognize(side: WeightsSide) -> None:
    """Gives each of Megatron's layers and experts a tensor of its own, whichever way they were saved."""
    match = next(filter(None, map(MEGATRON.match, side.tensors)), None)
    if match is None:
        return
    side.layout = MEGATRON_LAYOUT
    strip(side, match["prefix"])
    for pattern in (_STACKED_LAYERS, _STACKED_EXPERTS):
        for name, tensor in list(side.tensors.items()):
            if (found := pattern.fullmatch(name)) and len(tensor.words) > 1 and 0 < tensor.words[0] <= MOST_STACKED:
                parts = {f"{found[1]}{number}.{found[2]}": part for number, part in enumerate(unstacked(tensor))}
                if not parts.keys() & side.tensors.keys():
                    del side.tensors[name]
                    side.tensors |= parts
    side.rename(lambda name: _expert_name(name).replace(".mtp_model_layer.", ".transformer_layer."))
    join_sections(side)
    for name in [name for name in side.tensors if name.endswith("_w") and ".linear_fc1." in name]:
        if (whole := name[:-2]) not in side.tensors and f"{whole}_v" in side.tensors and side.tensors[name].words:
            side.tensors[whole] = joined([side.tensors.pop(name), side.tensors.pop(f"{whole}_v")])


def _expert_name(name: str) -> str:
    match = next(filter(None, (pattern.fullmatch(name) for pattern in _ONE_EXPERT)), None)
    return f"{match['mlp']}.experts.{match['expert']}.{match['rest']}" if match else name


class Translation:
    def __init__(self, megatron: WeightsSide, other: WeightsSide, renames: Renames) -> None:
        self._side, self._other, self._renames = megatron, other, renames
        self._theirs = {text_model_name(name): tensor for name, tensor in other.tensors.items()}
        self._layers = len({match["layer"] for match in map(LAYER.fullmatch, megatron.tensors) if match} - {None})

    def apply(self) -> None:
        side, translated = self._side, dict[str, Tensor]()
        for name, tensor in side.tensors.items():
            try:
                own = name in side.outside or self._renames(name) in self._other.tensors
                parts = {name: tensor} if own else dict(self._translate(name, tensor))
                if taken := [part for part in parts if part in translated]:
                    raise UnmappedError(f"another tensor also maps to {taken[0]}")
                translated |= parts
            except UnmappedError as why:
                side.leave_unmapped(name, str(why))
        side.tensors = translated
        self._fuse_experts()
        for name in self._theirs:  # DeepSeek's layer for multi-token prediction has its own copies of these
            if copy := re.fullmatch(r"(model\.layers\.\d+)\.(embed_tokens|shared_head\.head)\.weight", name):
                source = "model.embed_tokens.weight" if copy[2] == "embed_tokens" else "lm_head.weight"
                if source in translated and f"{copy[1]}.enorm.weight" in translated:
                    translated[name] = translated[source]

    def _translate(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        layer = LAYER.fullmatch(name)
        ours, rest, prefix = (layer["prefix"], layer["rest"], self._their_layer(layer)) if layer else ("", "", "")
        if names := renamed(name, prefix):
            self._side.zero_centered |= {names[0]} if rest == "self_attention.out_norm.weight" else set()
            yield self._choose(names), tensor
        elif tensor.words and (qkv := re.fullmatch(r"self_attention\.linear_qkv\.(weight|bias)", rest)):
            yield from self._attention(ours, f"{prefix}.self_attn", qkv[1], tensor)
        elif tensor.words and (mlp := _MLP.fullmatch(rest)):
            yield from self._mlp(ours, prefix, mlp, tensor)
        elif tensor.words and rest == "self_attention.in_proj.weight":
            by_head = f"{prefix}.linear_attn.in_proj_z.weight" not in self._theirs
            for module, part in split_in_proj(f"{ours}.self_attention", self._side, self._other, by_head).items():
                yield f"{prefix}.linear_attn.{module}.weight", part
        else:
            raise UnmappedError("its Hugging Face name is not known")

    def _their_layer(self, layer: re.Match[str]) -> str:
        if layer["layer"]:
            return f"model.layers.{layer['layer']}"
        apart = [f"{stack}.{layer['mtp']}" for stack in ("mtp.layers", "model.mtp_layers")]
        after = f"model.layers.{self._layers + int(layer['mtp'])}"
        return next((name for name in apart if f"{name}.input_layernorm.weight" in self._theirs), after)

    def _choose(self, names: list[str]) -> str:
        options = [spelling for name in names for spelling in spellings(name)]
        # Failing all, a name that exists wherever the rest of the layer does.
        usual = names[-1] if "layernorm" in names[0] else names[0]
        return next((option for option in options if option in self._theirs), usual)

    def _attention(self, ours: str, prefix: str, leaf: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        output = self._side.tensors.get(f"{ours}.self_attention.linear_proj.weight")
        parts = split_qkv(tensor, output, self._theirs.get(f"{prefix}.q_proj.{leaf}"), self._side, self._other)
        names = [f"{prefix}.{letter}_proj.{leaf}" for letter in "qkv"]
        if (fused := f"{prefix}.qkv_proj.{leaf}") in self._theirs:
            names, parts = [fused], [joined(parts)]
        start = 0
        for name, part in zip(names, parts, strict=True):
            self._side.naive[name] = narrowed(tensor, start, start + part.words[0])
            start += part.words[0]
            yield name, part

    def _mlp(self, ours: str, prefix: str, mlp: re.Match[str], tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        def name(projection: str) -> str:
            return self._choose([f"{prefix}.{mlp['mlp']}.{projection}_proj.{mlp['leaf']}"])

        down, rows = self._side.tensors.get(f"{ours}.{mlp['mlp']}.linear_fc2.weight"), tensor.words[0]
        if mlp["fc"] == "2":
            yield name("down"), tensor
        elif name("gate_up") in self._theirs:
            yield name("gate_up"), tensor
        elif rows % 2 or (down and down.shape[-1:] == (rows,)):  # no gate
            yield name("up"), tensor
        else:
            yield name("gate"), narrowed(tensor, 0, rows // 2)
            yield name("up"), narrowed(tensor, rows // 2, rows)

    def _fuse_experts(self) -> None:
        """transformers 5 holds a layer's experts in two tensors, which some models store transposed."""
        if self._other.weights.config.model_type == "gpt_oss":  # it interleaves gate and up
            return
        for match in filter(None, map(_FUSED_EXPERTS.fullmatch, self._theirs)):
            experts, ours = match["experts"], self._side.tensors
            gate_up, down = list[Tensor](), list[Tensor]()
            while all(f"{experts}.{len(down)}.{part}_proj.weight" in ours for part in ("gate", "up", "down")):
                gate, up, last = (
                    ours.pop(f"{experts}.{len(down)}.{part}_proj.weight") for part in ("gate", "up", "down")
                )
                gate_up.append(joined([gate, up]))
                down.append(last)
            if down:
                fused = {f"{experts}.gate_up_proj": stacked(gate_up), f"{experts}.down_proj": stacked(down)}
                flipped = {name: transposed(tensor) for name, tensor in fused.items()}
                fits = all(name in self._theirs and self._theirs[name].words == t.words for name, t in flipped.items())
                ours |= flipped if fits else fused
