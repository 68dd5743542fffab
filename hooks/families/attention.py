"""The family of ordinary attention layers, full or sliding-window."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from ...tap.record import REPLICATED, SHARDED, Checkpoint, Uncovered
from ...tap.recorder import Recorder
from .. import op
from ..points import CacheRow, Points, Site
from ..seams import watch
from ..support import PLAIN_CACHE_DTYPES

# These keep a token's row at cache[block, :, offset]. Others, such as the CPU build's, repack their pages,
# and reading those the same way would mix several tokens' bytes.
_PLAIN_BACKENDS = {
    "FlashAttentionBackend",
    "FlashInferBackend",
    "FlexAttentionBackend",
    "TritonAttentionBackend",
}
_FP8_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")


def covers(module: Any) -> bool:
    return isinstance(module, Attention) and type(module).forward is Attention.forward and module.attn_type == "decoder"


def points(site: Site) -> Points:
    layer, model = site.module, site.config.model_config
    heads = partial(_by_head, site, layer.num_heads, model.model_arch_config.total_num_attention_heads)
    kv_heads = partial(_by_head, site, layer.num_kv_heads, model.get_total_num_kv_heads())
    found = _cache_row(layer, kv_heads("kv"))
    if site.level != "light":
        q, k, v, mixed = heads("attn.q"), kv_heads("attn.k"), kv_heads("attn.v"), heads("attn.heads")
        found.checkpoints = [q, k, v, *found.checkpoints, mixed]
        found.installers.append(partial(_watch_op, layer, (q.name, k.name, v.name), mixed.name))
    return found


def _by_head(site: Site, local: int, total: int, part: str) -> Checkpoint:
    """With more ranks than heads, neighbouring ranks hold the same head."""
    ranks = site.config.parallel_config.tensor_parallel_size
    shards = total // local if local < total and ranks % (total // local) == 0 else ranks
    if total == 1:
        shards = 1
    layout = SHARDED if shards > 1 else REPLICATED
    return Checkpoint(f"L{site.layer}.{part}", site.layer, layout, site.tp_rank * shards // ranks, shards, heads=total)


def _cache_row(layer: Any, checkpoint: Checkpoint) -> Points:
    if layer.kv_sharing_target_layer_name is not None:  # it writes no row of its own
        return Points()
    if not _PLAIN_BACKENDS.intersection(base.__name__ for base in layer.attn_backend.__mro__):
        why = f"the cache layout of {layer.attn_backend.get_name()} is unknown; VLLM_TAP=ops sees these layers"
    elif layer.kv_cache_dtype not in PLAIN_CACHE_DTYPES + _FP8_DTYPES:
        why = f"a {layer.kv_cache_dtype} cache cannot be read; VLLM_TAP=ops sees these layers"
    else:
        return Points([checkpoint], cache_rows=[CacheRow(checkpoint, layer, partial(_rows, layer))])
    return Points(uncovered=[Uncovered(checkpoint.name, why, checkpoint.layer)])


def _rows(layer: Any, cache: Tensor) -> Tensor:
    if layer.kv_cache_dtype in _FP8_DTYPES:
        cache = cache.view(torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype())
    return cache.transpose(1, 2)  # from [blocks, heads, page, key and value]


def _watch_op(layer: Any, inputs: tuple[str, str, str], result: str, recorder: Recorder) -> None:
    """The backend's `forward` is inside the opaque op. The Transformers backend skips hooks on the layer itself."""

    def before(_: Any, query: Tensor, key: Tensor | None, value: Tensor | None, *args: Any, **kwargs: Any) -> None:
        for name, tensor in zip(inputs, (query, key, value), strict=True):
            if tensor is not None:
                op.take(name, tensor)

    def after(returned: Tensor, *args: Any, **kwargs: Any) -> None:
        op.take(result, kwargs.get("output", returned))

    lost = "an attention op's checkpoints"
    watch(layer.impl, "forward", before=op.guarded(lost, before), after=op.guarded(lost, after))
