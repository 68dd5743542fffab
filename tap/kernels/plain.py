"""The reference, in plain torch. It reads the row map on the host, so it is no use to a server on a GPU."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tapreport.tap.format.fingerprints import RAW, RAW_WORDS, SUMS
from tapreport.tap.format.hashing import LAST_SHIFT, ROUNDS, finalize, salts
from tapreport.tap.format.scores import TIE

from .descs import HELD, ROW_MAP_HEAD, WORDS, DescTable, OutputBuffers, TensorDesc, as_floats

BACKEND = "torch"
# Bounds the temporaries: about 40 bytes an element.
CHUNK_ELEMENTS = 1 << 20


def fingerprint(rows: Tensor, first: int = 0, masked: bool = False) -> Tensor:
    """[rows, width] to [rows, RAW_WORDS] int64, for a row that starts at element `first` of the unsharded one."""
    added, signs = _tables(rows.shape[1], first, rows.device)
    chunks = torch.split(rows, max(1, CHUNK_ELEMENTS // rows.shape[1]))
    return torch.cat([torch.cat([_hash(x, added), _sketch(x, signs, masked)], 1) for x in chunks])


def fingerprint_tensor(tensor: Tensor, desc: TensorDesc, outputs: OutputBuffers, row_kind: int, rows: int) -> None:
    if outputs.row_map[0, row_kind] == desc.rows:
        _fingerprint_row(tensor, desc, torch.arange(desc.rows, device=tensor.device), outputs, row_kind)


def fingerprint_cache(table: DescTable, index: Tensor, outputs: OutputBuffers, row_kind: int, rows: int) -> None:
    for view, desc in zip(table.views, table.descs, strict=True):
        _fingerprint_row(view, desc, index.flatten(), outputs, row_kind)


def hash_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    index = index.flatten()
    hashes = out[start : start + index.numel() * columns * 4].view(torch.int32).view(-1, columns)
    for view, desc in zip(table.views, table.descs, strict=True):
        there = (index >= 0) & (index < desc.rows)
        added = _tables(desc.outer * desc.inner, desc.first, view.device)[0]
        hashes[:, desc.hash_column] = 0
        hashes[there, desc.hash_column] = _hash(_gather(view, desc, index[there]), added)[:, 0].int()


def sum_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    index = index.flatten()
    sums = out[start : start + index.numel() * columns * 4].view(torch.float32).view(-1, columns)
    for view, desc in zip(table.views, table.descs, strict=True):
        there = (index >= 0) & (index < desc.rows)
        signs = _tables(desc.outer * desc.inner, desc.first, view.device)[1][:, 0]
        sums[:, desc.hash_column] = 0
        sums[there, desc.hash_column] = (as_floats(_gather(view, desc, index[there])) * signs).sum(1)


def score_tokens(logits: Tensor, token_ids: Tensor, plan: Tensor, out: Tensor) -> None:
    size = max(1, CHUNK_ELEMENTS // logits.shape[1])
    for rows, own, scores in zip(*(torch.split(each, size) for each in (logits, plan, out)), strict=True):
        values, tokens = rows.float(), token_ids.flatten()[own[:, :1].long()]
        inside = tokens.clamp(0, values.shape[1] - 1)
        logit, best = values.gather(1, inside).where(inside == tokens, torch.nan), values.amax(1, keepdim=True)
        weights, above = ((values - best) / own[:, 1:]).exp(), values > logit + TIE
        sums = [each.sum(1, keepdim=True) for each in ((values - best).exp(), weights, weights * above, above.float())]
        scores.copy_(torch.cat([tokens.float(), logit, best, *sums], 1))


def _fingerprint_row(tensor: Tensor, desc: TensorDesc, index: Tensor, outputs: OutputBuffers, row_kind: int) -> None:
    count, held = int(outputs.row_map[1, 0]), int(outputs.row_map[0, HELD])
    entries = outputs.row_map[ROW_MAP_HEAD : ROW_MAP_HEAD + count]
    places = (entries[:, row_kind] >= 0).nonzero()[:, 0]
    picked = index[entries[places, row_kind]]
    there = (picked >= 0) & (picked < desc.rows)
    places, rows = places[there], _gather(tensor, desc, picked[there])
    fingerprints = outputs.fingerprints[: count * outputs.columns * RAW.itemsize].view(torch.int64)
    fingerprints = fingerprints.view(count, outputs.columns, RAW_WORDS)
    fingerprints[places, desc.column] = fingerprint(rows, desc.first, bool(desc.masked))
    size, slots = rows.shape[1] * rows.element_size(), entries[places, HELD]
    if held and (desc.held_at + size) * held <= len(outputs.vectors):
        vectors = outputs.vectors[desc.held_at * held :][: size * held].view(held, size)
        vectors[slots[slots >= 0]] = rows.view(torch.uint8)[slots >= 0]


def _gather(tensor: Tensor, desc: TensorDesc, index: Tensor) -> Tensor:
    shape = desc.rows // desc.block_size, desc.block_size, desc.outer, desc.inner
    strides = desc.block_stride, desc.row_stride, desc.outer_stride, desc.inner_stride
    words = tensor.view(WORDS[tensor.element_size()]).as_strided(shape, strides)
    return words[index // desc.block_size, index % desc.block_size].flatten(1).contiguous().view(tensor.dtype)


@lru_cache(64)
def _tables(width: int, first: int, device: torch.device) -> tuple[Tensor, Tensor]:
    added = salts(np.arange(first, first + width))
    bits = finalize(added)[:, None] >> np.arange(SUMS, dtype=np.uint64) & np.uint64(1)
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
