"""The family of multi-head latent attention."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import MLAAttention

from ...tap.record import Checkpoint, Uncovered
from ..points import CacheRow, Points, Site
from ..support import PLAIN_CACHE_DTYPES


def covers(module: Any) -> bool:
    return isinstance(module, MLAAttention)


def points(site: Site) -> Points:
    layer, row = site.module, Checkpoint(f"L{site.layer}.kv", site.layer)
    if layer.kv_cache_dtype not in PLAIN_CACHE_DTYPES:
        return Points(uncovered=[Uncovered(row.name, f"a {layer.kv_cache_dtype} cache cannot be read", site.layer)])
    return Points([row], cache_rows=[CacheRow(row, layer, _rows)])


def _rows(cache: Tensor) -> Tensor:
    return cache.unsqueeze(2)  # [blocks, page, latent and rope]
