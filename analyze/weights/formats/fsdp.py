"""FSDP's sharded state dicts as verl saves them: a torch.save file for each rank."""

import re

from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.tensor import Tensor

from .chunked import add_chunked
from .dtensor import Placement, join_parts
from .ranks import rank_range, read_ranks
from .torch_save import TorchFile

RANK_FILE = re.compile(r"(?P<what>model|optim|extra_state)_world_size_(?P<size>[1-9]\d{0,8})_rank_\d+\.pt")


def read_fsdp(weights: Weights, names: list[str]) -> None:
    weights.format = "FSDP"
    matches = list(filter(None, map(RANK_FILE.fullmatch, names)))
    size = weights.settings("fsdp_config.json").size("world_size") or max(int(match["size"]) for match in matches)
    kinds = sorted({"model", *(match["what"] for match in matches if int(match["size"]) == size)})
    files = {what: [f"{what}_world_size_{size}_rank_{rank}.pt" for rank in rank_range(weights, size)] for what in kinds}
    if "huggingface" in names:
        weights.config_folder = weights.folder / "huggingface"
    if ranks := read_ranks(weights, files.pop("model")):
        _join(weights, list(ranks.values()))
    weights.companions = [name for others in files.values() for name in others]


def _join(weights: Weights, ranks: list[TorchFile]) -> None:
    parts: dict[str, dict[Placement | None, Tensor]] = {}
    for rank in ranks:
        for tensor in rank.tensors:
            # A plain tensor, such as a buffer, is whole on every rank.
            if parts.setdefault(tensor.name, {}).setdefault(rank.placements.get(tensor.name), tensor) is not tensor:
                weights.add_rank_part(tensor)
    for held in parts.values():
        if placed := [(tensor, place) for place, tensor in held.items() if place]:
            add_chunked(weights, join_parts(placed), placed[0][0].file_at() or weights.files[0].name)
        else:
            weights.add(held[None])
