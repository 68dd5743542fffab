"""Walks a loaded model and lists its checkpoints in execution order."""

import os
from dataclasses import replace
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from ..tap.record import Uncovered
from ..tap.settings import Level
from . import blocks, custom
from .families import FAMILIES, glm5next, moe, sparse
from .placing import with_wishes
from .points import Points, Site

_SPECIALIZED = (
    "this model's specialized decode fuses them away in FULL graphs; "
    """--additional-config '{"decode_backend": "stock"}' turns it off"""
)


def find_points(model: nn.Module, config: Any, level: Level, tp_rank: int, first_stage: bool) -> Points:
    """A draft model is not part of `model`, so its layers are left out."""
    layers = [Site(layer, index, level, config, tp_rank) for index, layer in _decoder_layers(model).items()]
    if not layers:
        return Points(
            uncovered=[Uncovered("layers", f"no list of decoder layers was found in {type(model).__name__}", 0)]
        )
    found, deep = Points(), level == "deep"
    if deep and config.parallel_config.use_sequence_parallel_moe:
        found.uncovered.append(Uncovered("deep checkpoints", "with sequence-parallel MoE a rank sees only some tokens"))
        deep = False
    layout = blocks.layout_between_blocks([layer.module for layer in layers])
    if deep and first_stage and not glm5next.covers(layers[0].module):
        found.extend(blocks.embedding(layers[0].module))
    for layer in layers:
        found.extend(_with_edges(layer, layout) if deep else Points.of(_mixer_points(layer), moe.points(layer)))
    found.extend(sparse.plans([site for layer in layers for site in _sites(layer)]))
    if level != "light":  # which reads the caches, and either decode path writes those
        found.extend(_specialized_decode(model, layers[0], deep))
    found.uncovered += _outside(model, layers)
    return with_wishes(found, custom.settle(os.environ), layers, deep)


def _with_edges(layer: Site, layout: str) -> Points:
    inner, experts = _mixer_points(layer), moe.points(layer)
    if glm5next.covers(layer.module):
        return glm5next.layer_points(layer, inner, experts)
    mixer = next((child for child in layer.module.children() if _cache_holders(child)), None)
    return blocks.layer_points(layer, mixer, inner, experts, layout)


def _mixer_points(layer: Site) -> Points:
    found, taken, unknown = Points(), [], []
    for site in _sites(layer):
        family = next((family for family in FAMILIES if family.covers(site.module)), None)
        if family is None or family in taken:  # a second one's checkpoints would have the first's names
            unknown.append(site.module)
        else:
            taken.append(family)
            found.extend(family.points(site))
    for module in unknown:
        if module not in found.claimed:
            found.uncovered.append(Uncovered(f"L{layer.layer}", _unknown(module), layer.layer))
    return found


def _specialized_decode(model: nn.Module, layer: Site, deep: bool) -> Points:
    """Several models have a decode path of their own, which never calls a layer's `forward`."""
    decode = next(filter(None, (getattr(module, "specialized_decode", None) for module in model.modules())), None)
    if decode is None:
        return Points()
    found = glm5next.specialized_points(decode) if deep and glm5next.covers(layer.module) else Points()
    found.uncovered.append(Uncovered("blocks' outputs and some ops' checkpoints, in decode steps", _SPECIALIZED))
    return found


def _outside(model: nn.Module, layers: list[Site]) -> list[Uncovered]:
    """Caches that belong to no decoder layer. An encoder's attention has none."""
    inside = {site.module for layer in layers for site in _sites(layer)}
    return [
        Uncovered(name, _unknown(module))
        for name, module in model.named_modules()
        if isinstance(module, AttentionLayerBase)
        and module not in inside
        and not getattr(module, "attn_type", "").startswith("encoder")
    ]


def _unknown(module: nn.Module) -> str:
    return f"the cache and op of a {type(module).__name__} layer are not read"


def _sites(layer: Site) -> list[Site]:
    return [replace(layer, module=module) for module in _cache_holders(layer.module)]


def _cache_holders(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if isinstance(inner, AttentionLayerBase)]


def _decoder_layers(model: nn.Module) -> dict[int, nn.Module]:
    """The list with the most layers that hold a cache. Other pipeline stages' layers are empty placeholders."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    best = max(lists, key=lambda layers: sum(bool(_cache_holders(layer)) for layer in layers), default=None)
    if best is None or not _cache_holders(best):
        return {}
    return {index: layer for index, layer in enumerate(best) if next(layer.parameters(), None) is not None}
