"""Sparse MLA: the positions that each token attends to, and how many of them the kernel was planned for."""

import sys
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapreport.hooks.common.method import Method
from tapreport.hooks.common.points import HookPlan
from tapreport.tap.format.types import Ints
from tapreport.tap.recorder import Recorder

from .context import VllmLayerContext


def choices(context: VllmLayerContext, op: Method) -> HookPlan:
    """Taken where attention reads them, as a layer may reuse an earlier one's."""
    if _buffer(context.module) is None:
        return HookPlan()
    checkpoint = context.replicated("idx.topk", discrete=True)
    return op.before(checkpoint, lambda q, attn_metadata: chosen(context.module, attn_metadata, len(q)))


def chosen(layer: Any, attn_metadata: Any, num_tokens: int) -> Tensor | None:
    if attn_metadata is not None and not _buffer_is_in_use(attn_metadata):
        return None
    return torch.sort(_buffer(layer)[:num_tokens]).values  # a GPU's top-k comes in no fixed order


def plans(contexts: list[VllmLayerContext]) -> HookPlan:
    """For all of a stage's layers at once: those of one cache group share a plan, and all share the buffer."""
    sparse = [context for context in contexts if _buffer(context.module) is not None]
    return HookPlan(after_forward=[partial(_record_plans, sparse)] if sparse else [])


def _buffer(layer: Any) -> Any:
    """[most tokens, most choices] of positions, filled up with -1."""
    impl = getattr(layer, "impl", None)
    return getattr(impl, "topk_indices_buffer", None) if getattr(impl, "is_sparse", False) else None


def _buffer_is_in_use(metadata: Any) -> bool:
    """Short prompts may attend densely, ShardQ reorders the rows, and GLM-5.3's fused kernel keeps its choices."""
    route = getattr(getattr(metadata, "prefill", None), "route", None)
    fused = getattr(sys.modules.get("vllm.models.glm5next.nvidia.sparse_indexer"), "SPECIALIZED_KPOOL", None)
    return (
        (route is None or route.name == "SPARSE_MQA")
        and getattr(metadata, "shardq", None) is None
        and not (fused is not None and fused.active())
    )


def _record_plans(contexts: list[VllmLayerContext], recorder: Recorder, attn_metadata: Any) -> None:
    seen = set()
    for context in contexts:
        metadata = attn_metadata[context.module.layer_name]
        if id(metadata) not in seen and len(planned := _planned(metadata)):
            valid = (_buffer(context.module)[: len(planned)] >= 0).sum(1, dtype=torch.int32)
            recorder.record_attention_plan(f"L{context.layer}.kv", planned, valid)
        seen.add(id(metadata))


def _planned(metadata: Any) -> Ints:
    """The lengths that the SM90 backend planned on the host, for the step's first tokens. Others have no plan."""
    plans: dict[Any, None] = dict.fromkeys(getattr(metadata, name, None) for name in ("state", "prefill_state"))
    lengths = [plan._lens_cpu.numpy()[: plan._qo_cpu.numpy()[-1]] for plan in plans if hasattr(plan, "_lens_cpu")]
    return np.concatenate([np.zeros(0, np.int64), *lengths])
