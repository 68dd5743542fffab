"""The reference, in plain torch. It reads the order on the host, so it is no use to a server on a GPU."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..mixing import LAST_SHIFT, ROUNDS, finalise, salts
from ..prints import RAW, RAW_WORDS, SUMS
from .sources import HELD, ORDER_HEAD, WORDS, Source, Table, Targets, as_floats

# Bounds the temporaries: about 40 bytes an element.
CHUNK_ELEMENTS = 1 << 20


def fingerprint(rows: Tensor, first: int = 0, masked: bool = False) -> Tensor:
    """[rows, width] to [rows, RAW_WORDS] int64, for a row that starts at element `first` of the unsharded one."""
    added, signs = _tables(rows.shape[1], first, rows.device)
    chunks = torch.split(rows, max(1, CHUNK_ELEMENTS // rows.shape[1]))
    return torch.cat([torch.cat([_hash(x, added), _sketch(x, signs, masked)], 1) for x in chunks])


def print_tensor(tensor: Tensor, source: Source, targets: Targets, way: int, rows: int) -> None:
    if targets.order[0, way] == source.rows:
        _print(tensor, source, torch.arange(source.rows, device=tensor.device), targets, way)


def print_table(table: Table, index: Tensor, targets: Targets, way: int, rows: int) -> None:
    for view, source in zip(table.views, table.sources, strict=True):
        _print(view, source, index.flatten(), targets, way)


def hash_table(table: Table, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    index = index.flatten()
    hashes = out[start : start + index.numel() * columns * 4].view(torch.int32).view(-1, columns)
    for view, source in zip(table.views, table.sources, strict=True):
        there = (index >= 0) & (index < source.rows)
        added = _tables(source.outer * source.inner, source.first, view.device)[0]
        hashes[:, source.place] = 0
        hashes[there, source.place] = _hash(_gather(view, source, index[there]), added)[:, 0].int()


def _print(tensor: Tensor, source: Source, index: Tensor, targets: Targets, way: int) -> None:
    count, held = int(targets.order[1, 0]), int(targets.order[0, HELD])
    entries = targets.order[ORDER_HEAD : ORDER_HEAD + count]
    places = (entries[:, way] >= 0).nonzero()[:, 0]
    picked = index[entries[places, way]]
    there = (picked >= 0) & (picked < source.rows)
    places, rows = places[there], _gather(tensor, source, picked[there])
    prints = targets.prints[: count * targets.columns * RAW.itemsize].view(torch.int64)
    prints = prints.view(count, targets.columns, RAW_WORDS)
    prints[places, source.column] = fingerprint(rows, source.first, bool(source.masked))
    size, slots = rows.shape[1] * rows.element_size(), entries[places, HELD]
    if held and (source.held_at + size) * held <= len(targets.vectors):
        vectors = targets.vectors[source.held_at * held :][: size * held].view(held, size)
        vectors[slots[slots >= 0]] = rows.view(torch.uint8)[slots >= 0]


def _gather(tensor: Tensor, source: Source, index: Tensor) -> Tensor:
    shape = source.rows // source.page, source.page, source.outer, source.inner
    strides = source.block_stride, source.row_stride, source.outer_stride, source.inner_stride
    words = tensor.view(WORDS[tensor.element_size()]).as_strided(shape, strides)
    return words[index // source.page, index % source.page].flatten(1).contiguous().view(tensor.dtype)


@lru_cache(64)
def _tables(width: int, first: int, device: torch.device) -> tuple[Tensor, Tensor]:
    added = salts(np.arange(first, first + width))
    bits = finalise(added)[:, None] >> np.arange(SUMS, dtype=np.uint64) & np.uint64(1)
    signs = 1 - 2 * bits.astype(np.float32)
    return torch.from_numpy(added.view(np.int64)).to(device), torch.from_numpy(signs).to(device)


def _hash(rows: Tensor, added: Tensor) -> Tensor:
    size = rows.element_size()
    words = rows.view(WORDS[size]).long()
    x = (words & (1 << 8 * size) - 1 if size < 8 else words) + added
    for shift, multiplier in ROUNDS:
        x = _fold(x, shift).mul_(multiplier - (1 << 64))  # the same bits as a signed number
    total = _fold(x, LAST_SHIFT).sum(1, keepdim=True)
    return total + (total == 0)  # 0 is kept for "not taken"


def _fold(x: Tensor, shift: int) -> Tensor:
    """x ^= x >> shift, with the unsigned shift that torch lacks."""
    return x.bitwise_xor_((x >> shift).bitwise_and_((1 << 64 - shift) - 1))


def _sketch(rows: Tensor, signs: Tensor, masked: bool) -> Tensor:
    values = as_floats(rows)
    bad = ~(values < torch.inf) if masked else ~values.isfinite()
    values = values.nan_to_num(0.0, 0.0, 0.0)
    peak = values.abs().amax(1, keepdim=True)
    values = values / peak.masked_fill(peak == 0, 1)
    norm = values.square().sum(1, keepdim=True).sqrt()
    count = bad.sum(1, keepdim=True).float()
    return torch.cat([count, peak, norm, values @ signs, torch.zeros_like(peak)], 1).view(torch.int64)
