"""The family of mixture-of-experts blocks: the router's logits, and the experts that it chose."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import MoERunner

from tapreport.hooks.common.method import Method, is_a
from tapreport.hooks.common.points import HookPlan

from .context import VllmLayerContext


def points(context: VllmLayerContext) -> HookPlan:
    """`context` is a decoder layer. Experts have no cache, so `light` sees them only through the next layer's."""
    blocks = [module for module in context.module.modules() if isinstance(getattr(module, "experts", None), nn.Module)]
    runners = [module for module in context.module.modules() if isinstance(module, MoERunner)]
    if context.level == "light" or not (blocks or runners):
        return HookPlan()
    if len(runners) != 1:
        return context.lacks(
            "moe", f"{type(context.module).__name__} has not exactly one MoERunner, so its router is unseen"
        )
    runner = runners[0]
    if runner.moe_config.is_sequence_parallel:
        return context.lacks("moe", "with sequence-parallel MoE a rank sees only some tokens")
    # On a GPU the router runs inside an opaque op. vLLM's CPU build calls a plain function.
    if not (context.may_be_traced or isinstance(runner._forward_entry, torch._ops.OpOverloadPacket)):
        return context.lacks("moe", "the compiler traces this router; VLLM_TAP=deep sees it")
    return HookPlan.of(_logits(context, runner), _route(context, runner))


def _logits(context: VllmLayerContext, runner: Any) -> HookPlan:
    if is_a(runner, "TransformersMoERunner"):
        return context.lacks("moe.router", "transformers' own router hands vLLM only its choices")
    experts = runner.moe_config.num_logical_experts  # a shared expert's gate may follow theirs
    dispatch = Method(runner, "_maybe_dispatch")
    return dispatch.before(context.replicated("moe.router"), lambda router_logits: router_logits[:, :experts])


def _route(context: VllmLayerContext, runner: Any) -> HookPlan:
    if runner.is_monolithic:
        return context.lacks("moe.route", "this MoE kernel chooses the experts itself")
    router, checkpoint = runner.router, context.replicated("moe.route", discrete=True)

    def chosen(topk_ids: Tensor) -> Tensor | None:
        """Sorted, as kernels order them differently."""
        own = _own_rows(runner, topk_ids)
        return None if own is None else own[:, : router.top_k].int().sort().values

    if router.eplb_state is not None:  # it goes on to spread one expert's tokens over its copies
        return Method(router, "_apply_eplb_mapping").before(checkpoint, chosen)
    return Method(router, "select_experts").after(checkpoint, lambda result: chosen(result[1]))


def _own_rows(runner: Any, rows: Tensor) -> Tensor | None:
    """Data-parallel ranks may gather each other's tokens before they route them."""
    if not runner.do_naive_dispatch_combine:
        return rows
    if torch.compiler.is_compiling():
        return None
    replicas: Any = get_forward_context().dp_metadata
    counts, rank = replicas.num_tokens_across_dp_cpu.numpy(), runner.moe_config.dp_rank  # on the host
    start = int(counts[:rank].sum())
    return rows[start : start + int(counts[rank])] if len(rows) == counts.sum() else None
