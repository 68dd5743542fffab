"""DeepSeek-V3.2's MLA on CUDA, which GLM-5.2 shares. It has its own `forward`, around one call that attends."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from tapreport.hooks.common.method import Method
from tapreport.hooks.common.points import HookPlan

from . import sparse
from .context import VllmLayerContext


def covers(layer: Any) -> bool:
    """ROCm's subclass has yet another `forward`."""
    return bool(type(layer).forward.__qualname__ == "DeepseekV32Attention.forward")


def points(context: VllmLayerContext, caches: HookPlan) -> HookPlan:
    layer = context.module
    heads = partial(context.by_head, total=layer.num_heads * context.tp_size)
    op = Method(layer, "_sparse_indexer_and_attn")  # these models are not compiled

    def chosen(attn_metadata: Any) -> Tensor | None:
        """The kernel's queries lack the step's padding, which its slots have."""
        slots: Any = get_forward_context().slot_mapping
        return sparse.chosen(layer, attn_metadata, len(slots[layer.layer_name]))

    if getattr(layer, "_fp8_query", False):
        query = context.lacks("mla.q", "with this fp8 cache, the query after RoPE exists only in another form")
    else:
        query = op.before(heads("mla.q"), lambda q_nope, mqa_q: torch.cat([q_nope, mqa_q], -1))
    return HookPlan.of(
        query,
        op.before(context.replicated("mla.latent"), "kv_c"),
        op.before(context.replicated("mla.rope"), "k_pe"),
        caches,
        # Piecewise graphs break inside `op`, so only a hook in there sees which way each step attends.
        Method(layer.impl, "forward_mqa").before(context.replicated("idx.topk", discrete=True), chosen),
        op.after(heads("mla.out"), "output"),
    )
