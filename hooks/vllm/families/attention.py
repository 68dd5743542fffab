"""The family of ordinary attention layers, full or sliding-window."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from tapreport.hooks.common import op
from tapreport.hooks.common.patch import watch
from tapreport.hooks.common.points import CacheRow, HookPlan
from tapreport.hooks.vllm.support import PLAIN_CACHE_DTYPES
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.recorder import Recorder

from .context import VllmLayerContext

# These keep a token's row at cache[block, :, offset]. Others, such as the CPU build's, repack their blocks,
# and reading those the same way would mix several tokens' bytes.
_PLAIN_BACKENDS = (
    "FlashAttentionBackend",
    "FlashInferBackend",
    "FlashInferTSBackend",
    "FlexAttentionBackend",
    "HpcAttentionBackend",
    "TritonAttentionBackend",
)
_PLAIN_UNLESS_SHUFFLED = ("AiterFlashAttentionBackend", "RocmAiterUnifiedAttentionBackend")
FP8_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")


def covers(module: Any) -> bool:
    return isinstance(module, Attention) and type(module).forward is Attention.forward and module.attn_type == "decoder"


def points(context: VllmLayerContext) -> HookPlan:
    layer, model = context.module, context.config.model_config
    heads = partial(context.by_head, total=model.model_arch_config.total_num_attention_heads, local=layer.num_heads)
    kv_heads = partial(context.by_head, total=model.get_total_num_kv_heads(), local=layer.num_kv_heads)
    found = _cache_row(context, kv_heads("kv"))
    if context.level != "light":
        q, k, v, mixed = heads("attn.q"), kv_heads("attn.k"), kv_heads("attn.v"), heads("attn.heads")
        found.checkpoints = [q, k, v, *found.checkpoints, mixed]
        found.installers.append(partial(_watch_op, layer, (q.name, k.name, v.name), mixed.name))
    return found


def has_plain_rows(backend: Any) -> bool:
    """A composite backend sends each batch to one of two others, which share the cache."""
    if hasattr(backend, "general_backend_cls"):
        return has_plain_rows(backend.general_backend_cls) and has_plain_rows(backend.causal_backend_cls)
    bases = {base.__name__ for base in backend.__mro__}
    if bases.intersection(_PLAIN_UNLESS_SHUFFLED):
        from vllm._aiter_ops import rocm_aiter_ops

        return not rocm_aiter_ops.is_shuffle_kv_cache_enabled()
    return bool(bases.intersection(_PLAIN_BACKENDS))


def _cache_row(context: VllmLayerContext, checkpoint: Checkpoint) -> HookPlan:
    layer = context.module
    if layer.kv_sharing_target_layer_name is not None:  # it writes no row of its own
        return HookPlan()
    if not has_plain_rows(layer.attn_backend):
        why = f"the cache layout of {layer.attn_backend.get_name()} is unknown"
    elif layer.kv_cache_dtype not in (*PLAIN_CACHE_DTYPES, *FP8_DTYPES):
        why = f"a {layer.kv_cache_dtype} cache cannot be read"
    else:
        return HookPlan([checkpoint], cache_rows=[CacheRow(checkpoint, layer, partial(_rows, layer))])
    return context.unread("kv", f"{why}; VLLM_TAP=ops sees these layers")


def as_numbers(layer: Any, cache: Tensor) -> Tensor:
    """An fp8 cache is stored as bytes."""
    if layer.kv_cache_dtype not in FP8_DTYPES:
        return cache
    return cache.view(torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype())


def _rows(layer: Any, cache: Tensor) -> Tensor:
    return as_numbers(layer, cache).transpose(1, 2)  # from [blocks, heads, block_size, key and value]


def _watch_op(layer: Any, inputs: tuple[str, str, str], result: str, recorder: Recorder) -> None:
    """The backend's `forward` is inside the opaque op. The Transformers backend skips hooks on the layer itself."""

    def before(_: Any, query: Tensor, key: Tensor | None, value: Tensor | None, *args: Any, **kwargs: Any) -> None:
        for name, tensor in zip(inputs, (query, key, value), strict=True):
            if tensor is not None:
                op.take(name, tensor)

    def after(returned: Tensor, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("output_block_scale") is None:  # or a fusion has packed it as FP4, whose bytes are no numbers
            op.take(result, kwargs.get("output", returned))

    lost = "an attention op's checkpoints"
    watch(layer.impl, "forward", before=op.guarded(lost, before), after=op.guarded(lost, after))
