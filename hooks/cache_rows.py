"""Reads back the cache rows that a step wrote, all layers of one shape together."""

from collections import defaultdict

import torch
from torch import Tensor

from ..tap.capture import Capture
from ..tap.fingerprint import CHUNK_ELEMENTS
from .points import CacheRow


def take_cache_rows(capture: Capture, layers: list[CacheRow], slots_by_layer: dict[str, Tensor]) -> None:
    if not len(capture.rows):
        return
    by_slots = defaultdict(list)
    for layer in layers:
        by_slots[id(slots_by_layer[layer.layer_name])].append(layer)  # a cache group's layers share one tensor
    for group in by_slots.values():
        _take_group(capture, group, slots_by_layer[group[0].layer_name].index_select(0, capture.rows))


def _take_group(capture: Capture, layers: list[CacheRow], slots: Tensor) -> None:
    written = slots >= 0
    waiting: dict[object, dict[str, Tensor]] = defaultdict(dict)

    def flush(alike: dict[str, Tensor]) -> None:
        if alike:
            capture.take_gathered(list(alike), torch.stack(list(alike.values()), 1), written)
            alike.clear()

    for layer in layers:
        rows = layer.read(slots)
        alike = waiting[rows.shape, rows.dtype, layer.checkpoint.shard]
        alike[layer.checkpoint.name] = rows
        if len(alike) * rows.numel() >= CHUNK_ELEMENTS:
            flush(alike)
    for alike in waiting.values():
        flush(alike)
