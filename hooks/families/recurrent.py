"""The states of recurrent mixers: a window of inputs for the convolution, and the recurrence's own."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from ...tap.record import LOCAL, REPLICATED, SHARDED, Checkpoint
from ..points import Points, Site, State


def covers(module: Any) -> bool:
    return isinstance(module, MambaBase) and len(tuple(module.get_state_shape())) == 2


def points(site: Site) -> Points:
    ranks = site.config.parallel_config.tensor_parallel_size
    # A rank's convolution holds its pieces of several projections, side by side, so shards do not join.
    conv = Checkpoint(f"L{site.layer}.conv", site.layer, LOCAL if ranks > 1 else REPLICATED)
    state = Checkpoint(f"L{site.layer}.state", site.layer, SHARDED if ranks > 1 else REPLICATED, site.tp_rank, ranks)
    windows = partial(_windows, site.config.num_speculative_tokens)
    return Points([conv, state], states=[State(conv, site.module, windows), State(state, site.module, _state)])


def _windows(drafts: int, cache: tuple[Tensor, ...]) -> Tensor:
    """With drafts the buffer is longer, and the state after each token is a window on it."""
    conv = cache[0].transpose(1, 2) if is_conv_state_dim_first() else cache[0]  # [blocks, time, channels]
    return conv.unfold(1, conv.shape[1] - drafts, 1).transpose(2, 3)


def _state(cache: tuple[Tensor, ...]) -> Tensor:
    return cache[1].view(len(cache[1]), 1, 1, -1)
