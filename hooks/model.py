"""Walks a loaded model and lists its checkpoints in execution order."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from ..tap.record import Uncovered
from ..tap.settings import Level
from . import blocks
from .families import FAMILIES
from .points import Points, Site


def find_points(model: nn.Module, config: Any, level: Level, tp_rank: int, first_stage: bool) -> Points:
    """A draft model is not part of `model`, so its layers are left out."""
    layers = _decoder_layers(model)
    if not layers:
        return Points(
            uncovered=[Uncovered("layers", f"no list of decoder layers was found in {type(model).__name__}", 0)]
        )
    found, deep = Points(), level == "deep"
    if deep and config.parallel_config.use_sequence_parallel_moe:
        found.uncovered.append(Uncovered("deep checkpoints", "with sequence-parallel MoE a rank sees only some tokens"))
        deep = False
    families = {
        index: _family_points([Site(module, index, level, config, tp_rank) for module in _cache_holders(layer)])
        for index, layer in layers.items()
    }
    for points in _with_blocks(layers, families, first_stage) if deep else families.values():
        found.extend(points)
    return found


def _with_blocks(layers: dict[int, nn.Module], families: dict[int, Points], first_stage: bool) -> Iterator[Points]:
    if first_stage:
        yield blocks.embedding(layers[min(layers)])
    layout = blocks.layout_between_blocks(list(layers.values()))
    for index, layer in layers.items():
        mixer = next((child for child in layer.children() if _cache_holders(child)), None)
        yield blocks.layer_points(layer, index, mixer, families[index], layout)


def _family_points(sites: list[Site]) -> Points:
    found, taken = Points(), []
    for site in sites:
        family = next((family for family in FAMILIES if family.covers(site.module)), None)
        if family is None or family in taken:  # a second one's checkpoints would have the first's names
            why = f"the cache and op of a {type(site.module).__name__} layer are not read"
            found.uncovered.append(Uncovered(f"L{site.layer}", why, site.layer))
        else:
            taken.append(family)
            found.extend(family.points(site))
    return found


def _cache_holders(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if isinstance(inner, AttentionLayerBase)]


def _decoder_layers(model: nn.Module) -> dict[int, nn.Module]:
    """The list with the most layers that hold a cache. Other pipeline stages' layers are empty placeholders."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    best = max(lists, key=lambda layers: sum(bool(_cache_holders(layer)) for layer in layers), default=None)
    if best is None or not _cache_holders(best):
        return {}
    return {index: layer for index, layer in enumerate(best) if next(layer.parameters(), None) is not None}
