"""Finds the parts of a transformers model that vLLM's checkpoints are named after."""

import re
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from tapreport.hooks.common.decoder_layer import MLP_NAMES

_MIXERS = ("self_attn", "self_attention", "attention", "attn", "linear_attn", "mamba", "mixer", "temporal_block")
_MLPS = (*MLP_NAMES, "shared_mlp", "mixer")
_IS_MLP = re.compile("MLP|MoE", re.IGNORECASE)


@dataclass(frozen=True)
class Layer:
    index: int
    module: nn.Module
    mixer: Any  # attention or a recurrent block; None unless there is exactly one
    mlp: Any
    router: Any

    @classmethod
    def of(cls, index: int, module: nn.Module) -> Self:
        children = dict(module.named_children())
        mixers = [children[name] for name in _MIXERS if name in children]
        mixers = [mixer for mixer in mixers if not _IS_MLP.search(type(mixer).__name__.removeprefix(_family(module)))]
        mlp = next((children[name] for name in _MLPS if name in children and children[name] not in mixers), None)
        routed = mlp is not None and any("expert" in name for name, _ in mlp.named_children())
        router = getattr(mlp, "gate", None) or getattr(mlp, "router", None) if routed else None
        return cls(index, module, mixers[0] if len(mixers) == 1 else None, mlp, router)

    @property
    def latent(self) -> bool:
        return hasattr(self.mixer, "kv_a_layernorm")

    @property
    def attends(self) -> bool:
        """Recurrent mixers convolve their input, and attention does not."""
        if self.mixer is None:
            return False
        return self.latent or not any("conv" in name for name, _ in self.mixer.named_parameters())


@dataclass(frozen=True)
class Anatomy:
    entries: list[nn.Module]  # the transformers models around the layers, outermost first
    stack: nn.Module  # the module that runs the layers, and returns the last norm's output
    layers: list[Layer]
    config: Any  # of the text model

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Looks through wrappers, such as a vision model's, PEFT's and DDP's."""
        modules = dict(model.named_modules())
        lists = {name: module for name, module in modules.items() if isinstance(module, nn.ModuleList) and len(module)}
        outer = next((module for module in modules.values() if hasattr(module, "get_input_embeddings")), None)
        if outer is None or not lists:
            raise ValueError(f"{type(model).__name__} is not a transformers model with a list of layers")
        if outer.config.is_encoder_decoder:
            raise ValueError(f"{type(model).__name__} is an encoder-decoder model, and only decoders can be recorded")
        embeddings = outer.get_input_embeddings()

        def merit(name: str) -> tuple[bool, int]:
            beside_embeddings = embeddings in modules[name.rpartition(".")[0]].children()
            return beside_embeddings, sum(parameter.numel() for parameter in lists[name].parameters())

        path = max(lists, key=merit).split(".")
        above = [modules[".".join(path[:depth])] for depth in range(len(path))]
        entries = [module for module in above if hasattr(type(module), "get_input_embeddings")]
        layers = [Layer.of(index, module) for index, module in enumerate(lists[".".join(path)])]
        innermost: Any = entries[-1]
        return cls(entries, above[-1], layers, innermost.config.get_text_config())


def _family(layer: nn.Module) -> str:
    """The start of a model's class names, which may itself say MoE, as `Qwen3Moe` does."""
    return re.sub("(Decoder)?(Layer|Block)$", "", type(layer).__name__)
