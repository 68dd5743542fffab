"""The reference, in plain torch. It reads the row map on the host, so it is no use to a server on a GPU."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tapreport.tap.format.fingerprints import LARGEST, PACKED, PACKED_WORDS, SUMS, UNITS_PER_NORM
from tapreport.tap.format.hashing import LAST_SHIFT, ROUNDS, finalize, salts
from tapreport.tap.format.scores import TIE

from .descs import HELD, LOGITS, ROW_MAP_HEAD, WORDS, DescTable, OutputBuffers, TensorDesc, as_floats

BACKEND = "torch"
# Bounds the temporaries: about 40 bytes an element.
CHUNK_ELEMENTS = 1 << 20


def fingerprint(rows: Tensor, first: int = 0, masked: bool = False) -> Tensor:
    """[rows, width] to [rows, PACKED_WORDS] int64, for a row that starts at element `first` of the unsharded one."""
    added, signs = _tables(rows.shape[1], first, rows.device)
    chunks = torch.split(rows, max(1, CHUNK_ELEMENTS // rows.shape[1]))
    return torch.cat([torch.cat([_hash(x, added), _sketch(x, signs, masked)], 1) for x in chunks])


def fingerprint_tensor(tensor: Tensor, desc: TensorDesc, outputs: OutputBuffers, row_kind: int, rows: int) -> None:
    if outputs.row_map[0, row_kind] == desc.rows:
        _fingerprint_rows(tensor, desc, torch.arange(desc.rows, device=tensor.device), outputs, row_kind, None)


def fingerprint_cache(
    table: DescTable, index: Tensor, outputs: OutputBuffers, row_kind: int, rows: int, cells: Tensor | None = None
) -> None:
    for view, desc, own, wanted in _layers(table, index, cells):
        _fingerprint_rows(view, desc, own, outputs, row_kind, wanted)


def hash_cache(
    table: DescTable, index: Tensor, out: Tensor, start: int, columns: int, cells: Tensor | None = None
) -> None:
    hashes = out[start : start + index.shape[-1] * columns * 4].view(torch.int32).view(-1, columns)
    for view, desc, own, wanted in _layers(table, index, cells):
        entries = torch.arange(len(own), device=own.device) if wanted is None else wanted
        hashes[entries, desc.hash_column] = 0
        entries = entries[(own[entries] >= 0) & (own[entries] < desc.rows)]
        added = _tables(desc.width, desc.first, view.device)[0]
        hashes[entries, desc.hash_column] = _hash(_gather(view, desc, own[entries]), added)[:, 0].int()


def sum_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    sums = out[start : start + index.shape[-1] * columns * 4].view(torch.float32).view(-1, columns)
    for view, desc, own, _ in _layers(table, index, None):
        there = (own >= 0) & (own < desc.rows)
        signs = _tables(desc.width, desc.first, view.device)[1][:, 0]
        sums[:, desc.hash_column] = 0
        sums[there, desc.hash_column] = (as_floats(_gather(view, desc, own[there])) * signs).sum(1)


def top_logits(logits: Tensor, ids: Tensor, values: Tensor) -> None:
    for kept, top in zip((values, ids), logits.topk(ids.shape[1]), strict=True):
        kept.copy_(top)


def fingerprint_logits(
    logits: Tensor, desc: TensorDesc, outputs: OutputBuffers, rows: int, ids: Tensor, values: Tensor
) -> None:
    fingerprint_tensor(logits, desc, outputs, LOGITS, rows)
    top_logits(logits, ids, values)


def score_tokens(logits: Tensor, token_ids: Tensor, plan: Tensor, out: Tensor) -> None:
    size = max(1, CHUNK_ELEMENTS // logits.shape[1])
    for rows, own, scores in zip(*(torch.split(each, size) for each in (logits, plan, out)), strict=True):
        values, tokens = rows.float(), token_ids.flatten()[own[:, :1].long()]
        inside = tokens.clamp(0, values.shape[1] - 1)
        logit, best = values.gather(1, inside).where(inside == tokens, torch.nan), values.amax(1, keepdim=True)
        weights, above = ((values - best) / own[:, 1:]).exp(), values > logit + TIE
        sums = [each.sum(1, keepdim=True) for each in ((values - best).exp(), weights, weights * above, above.float())]
        scores.copy_(torch.cat([tokens.float(), logit, best, *sums], 1))


def _layers(
    table: DescTable, index: Tensor, cells: Tensor | None
) -> Iterator[tuple[Tensor, TensorDesc, Tensor, Tensor | None]]:
    """Each tensor with its own index, and the rows that `cells` wants of it."""
    layers = len(table.descs)
    for layer, (view, desc) in enumerate(zip(table.views, table.descs, strict=True)):
        wanted = None if cells is None else cells[cells % layers == layer] // layers
        yield view, desc, index[desc.index_row] if index.dim() > 1 else index, wanted


def _fingerprint_rows(
    tensor: Tensor, desc: TensorDesc, index: Tensor, outputs: OutputBuffers, row_kind: int, wanted: Tensor | None
) -> None:
    count, held = int(outputs.row_map[1, 0]), int(outputs.row_map[0, HELD])
    entries = outputs.row_map[ROW_MAP_HEAD : ROW_MAP_HEAD + count]
    places = ((entries[:, row_kind] >= 0) & (entries[:, row_kind] < len(index))).nonzero()[:, 0]
    if wanted is not None:
        places = places[torch.isin(places, wanted)]
    picked = index[entries[places, row_kind]]
    there = (picked >= 0) & (picked < desc.rows)
    places, rows = places[there], _gather(tensor, desc, picked[there])
    fingerprints = outputs.fingerprints[: count * outputs.columns * PACKED.itemsize].view(torch.int64)
    fingerprints = fingerprints.view(count, outputs.columns, PACKED_WORDS)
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
    ratio = norm.clamp(min=1)  # `norm` is 0 for a row of zeros, whose sums are 0 as well
    sums = (values.double() @ signs.double() * (UNITS_PER_NORM / ratio)).round().clamp(-32767, 32767)
    count = bad.sum(1, keepdim=True).clamp(max=65535)
    fields = (norm * peak).clamp(max=LARGEST), (1 / ratio).half(), sums.short(), count.short()
    return torch.cat([field.view(torch.int16) for field in fields], 1).view(torch.int64)
