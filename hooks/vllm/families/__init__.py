"""Layer families. To add one, write a module with the functions of its protocol, and list it here."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from tapreport.hooks.common.points import HookPlan

from . import attention, gdn, glm5next, kda, mamba2, mla, moe, sparse, standard
from .context import VllmLayerContext


class MixerFamily(Protocol):
    """A kind of module that holds a cache."""

    def covers(self, module: Any) -> bool: ...

    def points(self, context: VllmLayerContext) -> HookPlan: ...


class MlpFamily(Protocol):
    """A kind of MLP with checkpoints inside it."""

    def points(self, context: VllmLayerContext) -> HookPlan:
        """`context` is a decoder layer. The plan is empty if it has no such MLP."""


class LayerFamily(Protocol):
    """A way to join a mixer and an MLP into a decoder layer. It supplies the checkpoints of `deep`."""

    def covers(self, layer: Any) -> bool: ...

    def model_points(self, model: nn.Module, layers: list[VllmLayerContext], first_stage: bool) -> HookPlan:
        """What comes before the first layer, or belongs to none."""

    def layer_points(self, context: VllmLayerContext, mixer: HookPlan, experts: HookPlan, layout: str) -> HookPlan:
        """The layer's checkpoints, with those of its blocks among them. `layout` is that of a block's output."""


MIXERS: tuple[MixerFamily, ...] = (attention, mla, mamba2, gdn, kda)
MLPS: tuple[MlpFamily, ...] = (moe,)
LAYERS: tuple[LayerFamily, ...] = (glm5next, standard)  # the first that covers a layer is used
# These are given all of a pipeline stage's mixers at once, for what the mixers share.
SHARED: tuple[Callable[[list[VllmLayerContext]], HookPlan], ...] = (sparse.plans,)
