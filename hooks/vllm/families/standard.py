"""The family of ordinary decoder layers: a mixer and an MLP, around one residual stream."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import MoERunner

from tapreport.hooks.common import decoder_layer
from tapreport.hooks.common.points import HookPlan
from tapreport.tap.format.records import LOCAL, REPLICATED

from .context import VllmLayerContext, cache_holders


def covers(layer: Any) -> bool:
    return True


def model_points(model: nn.Module, layers: list[VllmLayerContext], first_stage: bool) -> HookPlan:
    return decoder_layer.embedding(layers[0].module) if first_stage else HookPlan()


def layer_points(context: VllmLayerContext, mixer: HookPlan, experts: HookPlan, layout: str) -> HookPlan:
    child = next((child for child in context.module.children() if cache_holders(child)), None)
    return decoder_layer.layer_points(context, child, mixer, experts, layout)


def layout_between_blocks(layers: list[nn.Module]) -> str:
    """Some models leave a block's all-reduce to the next norm, and their blocks' edges hold partial sums."""
    modules = [module for layer in layers for module in layer.modules()]
    runners = [module for module in modules if isinstance(module, MoERunner)]
    reduced_by_runner = {module for runner in runners for module in runner.modules()}
    deferred = any(runner.moe_config.skip_final_all_reduce for runner in runners) or any(
        getattr(module, "reduce_results", True) is False for module in modules if module not in reduced_by_runner
    )
    return LOCAL if deferred else REPLICATED
