"""Walks a loaded model and lists its checkpoints in execution order."""

import os
from dataclasses import replace
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from tapreport.hooks.common import custom
from tapreport.hooks.common.custom_points import with_custom_checkpoints
from tapreport.hooks.common.points import HookPlan
from tapreport.tap.format.records import Uncovered
from tapreport.tap.settings import Level

from .families import LAYERS, MIXERS, MLPS, SHARED, LayerFamily
from .families.context import VllmLayerContext, cache_holders, specialized_decode
from .families.standard import layout_between_blocks

_SPECIALIZED = (
    "this model's specialized decode fuses them away in FULL graphs; "
    """--additional-config '{"decode_backend": "stock"}' turns it off"""
)


def find_points(model: nn.Module, config: Any, level: Level, tp_rank: int, first_stage: bool) -> HookPlan:
    """A draft model is not part of `model`, so its layers are left out."""
    tp_size, compiled = config.parallel_config.tensor_parallel_size, bool(config.compilation_config.mode)
    layers = [
        VllmLayerContext(layer, index, level, tp_rank, tp_size, compiled, config)
        for index, layer in _decoder_layers(model).items()
    ]
    if not layers:
        why = f"no list of decoder layers was found in {type(model).__name__}"
        return HookPlan(uncovered=[Uncovered("layers", why, 0)])
    found, deep = HookPlan(), level == "deep"
    if deep and config.parallel_config.use_sequence_parallel_moe:
        found.uncovered.append(Uncovered("deep checkpoints", "with sequence-parallel MoE a rank sees only some tokens"))
        deep = False
    layout = layout_between_blocks([layer.module for layer in layers])
    if deep:
        found.extend(_family_of(layers[0]).model_points(model, layers, first_stage))
    for layer in layers:
        blocks = _mixer_points(layer), HookPlan.of(*(family.points(layer) for family in MLPS))
        found.extend(_family_of(layer).layer_points(layer, *blocks, layout) if deep else HookPlan.of(*blocks))
    for shared in SHARED:
        found.extend(shared([context for layer in layers for context in _cache_contexts(layer)]))
    if level != "light" and specialized_decode(model) is not None:  # `light` reads the caches, which both paths write
        found.uncovered.append(Uncovered("blocks' outputs and some ops' checkpoints, in decode steps", _SPECIALIZED))
    found.uncovered += _outside(model, layers)
    return with_custom_checkpoints(found, custom.freeze(os.environ), layers, deep)


def _family_of(layer: VllmLayerContext) -> LayerFamily:
    return next(family for family in LAYERS if family.covers(layer.module))


def _mixer_points(layer: VllmLayerContext) -> HookPlan:
    found, taken, unknown = HookPlan(), [], []
    for context in _cache_contexts(layer):
        family = next((family for family in MIXERS if family.covers(context.module)), None)
        if family is None or family in taken:  # a second one's checkpoints would have the first's names
            unknown.append(context.module)
        else:
            taken.append(family)
            found.extend(family.points(context))
    for module in unknown:
        if module not in found.claimed:
            found.uncovered.append(Uncovered(f"L{layer.layer}", _unknown(module), layer.layer))
    return found


def _outside(model: nn.Module, layers: list[VllmLayerContext]) -> list[Uncovered]:
    """Caches that belong to no decoder layer. An encoder's attention has none."""
    inside = {context.module for layer in layers for context in _cache_contexts(layer)}
    return [
        Uncovered(name, _unknown(module))
        for name, module in model.named_modules()
        if isinstance(module, AttentionLayerBase)
        and module not in inside
        and not getattr(module, "attn_type", "").startswith("encoder")
    ]


def _unknown(module: nn.Module) -> str:
    return f"the cache and op of a {type(module).__name__} layer are not read"


def _cache_contexts(layer: VllmLayerContext) -> list[VllmLayerContext]:
    return [replace(layer, module=module) for module in cache_holders(layer.module)]


def _decoder_layers(model: nn.Module) -> dict[int, nn.Module]:
    """The list with the most layers that hold a cache. Other pipeline stages' layers are empty placeholders."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    best = max(lists, key=lambda layers: sum(bool(cache_holders(layer)) for layer in layers), default=None)
    if best is None or not cache_holders(best):
        return {}
    return {index: layer for index, layer in enumerate(best) if next(layer.parameters(), None) is not None}
