"""transformers 5 holds a layer's experts in two tensors, and saves most models' experts one by one."""

import re

from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.views import MOST_STACKED, split, transposed, unstacked

from .sides import WeightsSide
from .spellings import common_name

_FUSED = re.compile(r"(?P<experts>.*\.experts)\.(?P<projection>gate_up|gate|up|down)_proj(?P<scale>_scale(_inv)?)?")


def unfuse_experts(side: WeightsSide, other: WeightsSide) -> None:
    """Gives each expert tensors of its own, where the other side does."""
    fused = list(filter(None, map(_FUSED.fullmatch, side.tensors)))
    if not fused:
        return
    theirs = {
        common_name(name).rpartition(".experts.")[0] for name in other.tensors if re.search(r"\.experts\.\d", name)
    }
    flipped = {match["experts"]: _is_transposed(side, other, match["experts"]) for match in fused}
    for match in fused:
        tensor = side.tensors[match[0]]
        projections = match["projection"].split("_")
        if common_name(match[0]).rpartition(".experts.")[0] not in theirs or len(tensor.words) != 3:
            continue
        tensor = transposed(tensor) if flipped[match["experts"]] else tensor
        if tensor.words[1] % len(projections) or not 0 < tensor.words[0] <= MOST_STACKED:
            continue
        del side.tensors[match[0]]
        for number, expert in enumerate(unstacked(tensor)):
            parts = split(expert, [expert.words[0] // len(projections)] * len(projections))
            for projection, part in zip(projections, parts, strict=True):
                side.tensors[f"{match['experts']}.{number}.{projection}_proj.weight{match['scale'] or ''}"] = part


def _is_transposed(side: WeightsSide, other: WeightsSide, experts: str) -> bool:
    """As [experts, inputs, outputs]. With a gate, the shapes tell. Without one, the hidden size does."""
    gate_up, down = (side.tensors.get(f"{experts}.{name}_proj") for name in ("gate_up", "down"))
    if gate_up and down:
        return _matrix(gate_up) != (2 * _matrix(down)[1], _matrix(down)[0])
    hidden = other.weights.config.size("hidden_size")
    return down is not None and _matrix(down)[0] != hidden == _matrix(down)[1]


def _matrix(tensor: Tensor) -> tuple[int, ...]:
    return (0, 0, *tensor.words)[-2:]
