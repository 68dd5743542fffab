"""What a vLLM layer family is given."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from tapreport.hooks.common.points import LayerContext


@dataclass(frozen=True)
class VllmLayerContext(LayerContext):
    config: Any  # the `VllmConfig`


def cache_holders(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if isinstance(inner, AttentionLayerBase)]


def specialized_decode(model: nn.Module) -> Any:
    """Several models have a decode path of their own, which never calls a layer's `forward`."""
    return next(filter(None, (getattr(module, "specialized_decode", None) for module in model.modules())), None)
