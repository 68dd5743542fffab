"""Computes fingerprints on the device, in plain torch, without reading anything back."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from .mixing import LAST_SHIFT, ROUNDS, finalise, salts
from .prints import SUMS

# Bounds the temporaries, which come out of the server's memory: about 40 bytes an element.
CHUNK_ELEMENTS = 1 << 20
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(rows: Tensor, shard: int = 0, masked: bool = False) -> Tensor:
    """[rows, width] of any dtype to [rows, RAW_WORDS] int64, laid out as `prints.RAW`.

    Elements are numbered as in the whole tensor, of which this is piece number `shard`. With
    `masked`, -inf is a mask and does not count as non-finite.
    """
    width = rows.shape[1]
    added, signs = _tables(width, shard * width, rows.device)
    chunks = torch.split(rows, max(1, CHUNK_ELEMENTS // width))
    return torch.cat([torch.cat([_hash(x, added), _sketch(x, signs, masked)], 1) for x in chunks])


@cache
def _tables(width: int, offset: int, device: torch.device) -> tuple[Tensor, Tensor]:
    added = salts(np.arange(offset, offset + width))
    bits = finalise(added)[:, None] >> np.arange(SUMS, dtype=np.uint64) & np.uint64(1)
    signs = 1 - 2 * bits.astype(np.float32)
    return upload(torch.from_numpy(added.view(np.int64)), device), upload(torch.from_numpy(signs), device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory: a copy from pageable memory waits for the device."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _hash(rows: Tensor, added: Tensor) -> Tensor:
    size = rows.element_size()
    words = rows.view(_WORDS[size]).long()
    x = (words & (1 << 8 * size) - 1 if size < 8 else words) + added
    for shift, multiplier in ROUNDS:
        x = _fold(x, shift).mul_(multiplier - (1 << 64))  # the same bits as a signed number
    total = _fold(x, LAST_SHIFT).sum(1, keepdim=True)
    return total + (total == 0)  # 0 is kept for "not taken"


def _fold(x: Tensor, shift: int) -> Tensor:
    """x ^= x >> shift, with the unsigned shift that torch lacks."""
    return x.bitwise_xor_((x >> shift).bitwise_and_((1 << 64 - shift) - 1))


def _sketch(rows: Tensor, signs: Tensor, masked: bool) -> Tensor:
    values = rows.float()
    bad = ~(values < torch.inf) if masked else ~values.isfinite()
    values = values.nan_to_num(0.0, 0.0, 0.0)
    peak = values.abs().amax(1, keepdim=True)
    values = values / peak.masked_fill(peak == 0, 1)
    norm = values.square().sum(1, keepdim=True).sqrt()
    count = bad.sum(1, keepdim=True).float()
    return torch.cat([count, peak, norm, values @ signs, torch.zeros_like(peak)], 1).view(torch.int64)
