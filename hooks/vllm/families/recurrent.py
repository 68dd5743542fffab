"""What the recurrent families share: a window of inputs for the convolution, and the recurrence's own state."""

from functools import partial

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from tapreport.hooks.common.points import HookPlan, RecurrentState

from .context import VllmLayerContext


def states(context: VllmLayerContext, heads: int) -> HookPlan:
    cache = context.config.cache_config
    if cache.use_replayssm or cache.use_kda_recoverssm or len(tuple(context.module.get_state_shape())) != 2:
        return context.unread("state", "a state that is replayed from its inputs is not written in every step")
    conv, state = context.local("conv"), context.by_head("state", heads)
    windows = partial(_windows, context.config.num_speculative_tokens)
    return HookPlan(
        [conv, state],
        states=[RecurrentState(conv, context.module, windows), RecurrentState(state, context.module, _state)],
    )


def _windows(drafts: int, cache: tuple[Tensor, ...]) -> Tensor:
    """With drafts the buffer is longer, and the state after each token is a window on it."""
    conv = cache[0].transpose(1, 2) if is_conv_state_dim_first() else cache[0]  # [blocks, time, channels]
    return conv.unfold(1, conv.shape[1] - drafts, 1).transpose(2, 3)


def _state(cache: tuple[Tensor, ...]) -> Tensor:
    return cache[1].view(len(cache[1]), 1, 1, -1)
