"""The family of multi-head latent attention, dense or sparse."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MLAAttention

from tapreport.hooks.common.method import Method
from tapreport.hooks.common.points import CacheRow, HookPlan
from tapreport.hooks.vllm.support import PLAIN_CACHE_DTYPES

from . import deepseek_v32, indexer, sparse
from .attention import FP8_DTYPES, as_numbers
from .context import VllmLayerContext

_SCALE_BYTES = 16  # in an fp8_ds_mla row: a float32 for each 128 of the latent's 512 values


def covers(module: Any) -> bool:
    return isinstance(module, MLAAttention)


def points(context: VllmLayerContext) -> HookPlan:
    layer = context.module
    caches = HookPlan.of(_cache_row(context), indexer.points(context))
    if context.level == "light":
        return caches
    if deepseek_v32.covers(layer):
        return deepseek_v32.points(context, caches)
    if type(layer).forward is not MLAAttention.forward:
        return HookPlan.of(caches, context.lacks("mla", f"{type(layer).__name__} runs its own kernels"))
    heads = partial(context.by_head, total=layer.num_heads * context.tp_size)
    op = Method(layer, "forward_impl")  # inside the opaque op, for prefill and decode alike
    return HookPlan.of(
        op.before(heads("mla.q"), "q"),
        op.before(context.replicated("mla.latent"), "k_c_normed"),
        op.before(context.replicated("mla.rope"), "k_pe") if layer.qk_rope_head_dim else HookPlan(),
        caches,
        sparse.choices(context, op),
        op.after(heads("mla.out"), "output"),
    )


def _cache_row(context: VllmLayerContext) -> HookPlan:
    layer, dtype = context.module, context.module.kv_cache_dtype
    if getattr(layer, "kv_sharing_target_layer_name", None) is not None:  # it writes no row of its own
        return HookPlan()
    if getattr(layer, "hisparse_cache", None) is not None:
        return context.unread("kv", "HiSparse keeps rows outside the cache; VLLM_TAP=ops sees these layers")
    if dtype in (*PLAIN_CACHE_DTYPES, *FP8_DTYPES):
        views = {"kv": partial(_rows, layer)}
    elif dtype == "fp8_ds_mla" and layer.kv_lora_rank == 512:
        views = _packed_parts(layer.kv_lora_rank, layer.qk_rope_head_dim)
    else:
        return context.unread("kv", f"a {dtype} cache cannot be read; VLLM_TAP=ops sees these layers")
    rows = [CacheRow(context.replicated(part), layer, view) for part, view in views.items()]
    return HookPlan([row.checkpoint for row in rows], cache_rows=rows)


def _rows(layer: Any, cache: Tensor) -> Tensor:
    return as_numbers(layer, cache)[
        :, :, None, : layer.head_size
    ]  # from [blocks, block_size, latent, rope and padding]


def _packed_parts(latent: int, rope: int) -> dict[str, partial[Tensor]]:
    """Each as the numbers that it holds: as mere bytes, a rounding would look like a gross change."""
    parts = {
        "kv": partial(_part, 0, latent, torch.float8_e4m3fn),
        "kv.rope": partial(_part, latent + _SCALE_BYTES, 2 * rope, torch.bfloat16),
        "kv.scale": partial(_part, latent, _SCALE_BYTES, torch.float32),
    }
    return {name: view for name, view in parts.items() if rope or name != "kv.rope"}


def _part(start: int, size: int, dtype: torch.dtype, cache: Tensor) -> Tensor:
    return cache.view(torch.uint8)[..., start : start + size].view(dtype).unsqueeze(2)
