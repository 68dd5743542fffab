"""GLM-5.3's sparse-attention indexer: its op's inputs, its cache of pooled keys, and the tail of the open pool."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from tapreport.hooks.common.method import Method, is_a
from tapreport.hooks.common.points import HookPlan, IndexerCacheRow
from tapreport.tap.format.records import Uncovered

from .context import VllmLayerContext

_INPUTS = {"idx.k": "k", "idx.gate": "gate_score", "idx.q": "q_quant", "idx.weights": "weights"}


def points(context: VllmLayerContext) -> HookPlan:
    """`context` is the MLA op. Another model's indexer is left unclaimed, and so is reported as an unknown layer."""
    indexer = getattr(context.module, "indexer", None)
    if indexer is None or not is_a(getattr(indexer, "k_cache", None), "Glm5NextIndexerCache"):
        return HookPlan()
    return HookPlan.of(_inputs(context), _caches(context), HookPlan(claimed=[indexer.k_cache, indexer.tail_cache]))


def _inputs(context: VllmLayerContext) -> HookPlan:
    if context.level == "light":
        return HookPlan()
    if not context.may_be_traced:
        return context.lacks("idx", "the indexer's inputs are outside its opaque op; VLLM_TAP=deep sees them")
    op = Method(context.module.indexer.indexer_op, "forward", like="forward_native")
    return HookPlan.of(*(op.before(context.replicated(part), argument) for part, argument in _INPUTS.items()))


def _caches(context: VllmLayerContext) -> HookPlan:
    indexer = context.module.indexer
    if current_platform.is_rocm():
        return context.lacks("idx.kv", "the layout of the indexer's caches on ROCm is unknown")
    in_tail = partial(_last_of_each_request, indexer.tail_cache, indexer.index_kpool)
    pools = partial(_pools, indexer.head_dim)
    rows = [
        IndexerCacheRow(
            context.replicated("idx.tail"), indexer.tail_cache, lambda cache: cache.transpose(1, 2), in_tail
        ),
        IndexerCacheRow(context.replicated("idx.kv"), indexer.k_cache, pools, lambda slots: slots),
    ]
    why = "an indexer's rows are fingerprinted when they are written, and not audited later"
    unaudited = [Uncovered(f"the ledger of {row.checkpoint.name}", why) for row in rows]
    return HookPlan([row.checkpoint for row in rows], indexer_rows=rows, uncovered=unaudited)


def _pools(width: int, cache: Tensor) -> Tensor:
    """A block has all its pools' fp8 keys, and then their scales. Only a pool's last token has a slot."""
    blocks, block_size, _ = cache.shape
    return cache.as_strided((blocks, block_size, 1, width), (cache.stride(0), width, width, 1)).view(
        torch.float8_e4m3fn
    )


def _last_of_each_request(tail: Any, pool: int, slots: Tensor) -> Tensor:
    """A request has one block, a ring of keys and gates. A prefill writes only its last `pool` tokens there."""
    blocks, written = slots // tail.kv_cache.shape[2], slots.clone()
    written[:-pool].masked_fill_(blocks[:-pool] == blocks[pool:], -1)
    return written
