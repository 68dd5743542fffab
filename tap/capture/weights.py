"""Fingerprints whole tensors of any size, in bounded memory and without waiting for the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tapreport.tap.format.packed import true_dtypes
from tapreport.tap.format.weights import Weight
from tapreport.tap.kernels.whole_tensor import fingerprint

_CHUNK_ELEMENTS = 1 << 24
_CHUNK_ROWS = 1 << 14
_FP8 = tuple(getattr(torch, f"float8_{kind}", None) for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"))
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, *_FP8)
_NORM, _NONFINITE = 2, -1  # where a `fingerprints.PACKED` has them, among its float32 and its int16


@dataclass(frozen=True)
class NamedTensor:
    name: str
    tensor: Tensor
    buffer: bool = False
    replicated: bool = False  # the same on every tensor-parallel rank
    moves: bool = False  # the engine may rewrite it while serving


class PendingWeights:
    """Fingerprints that the device is still computing. `with_totals` completes `described` from `totals`."""

    def __init__(self, items: Sequence[NamedTensor], device: torch.device) -> None:
        readable = _as_stored([item for item in items if _is_readable(item.tensor, device)])
        self.unread = [item.name for item in items if not _is_readable(item.tensor, device)]
        self.described = [_describe(item) for item in readable]
        self.totals = torch.zeros(len(readable), 3, dtype=torch.int64, device=device)
        for item, total in zip(readable, self.totals, strict=True):
            # Masks, and attention sinks that are padded, hold -inf on purpose.
            _add_up(item.tensor.detach(), total, masked=item.buffer or item.tensor.dim() < 2)


def _is_readable(tensor: Tensor, device: torch.device) -> bool:
    """A weight that is offloaded to the host would be read on the engine's thread."""
    return tensor.device.type == device.type and tensor.layout == torch.strided and not tensor.is_quantized


def _as_stored(items: list[NamedTensor]) -> list[NamedTensor]:
    """Under another type, a healthy byte may be NaN."""
    dtypes = true_dtypes([_describe(item) for item in items])
    return [
        replace(item, tensor=item.tensor.view(getattr(torch, dtypes[item.name]))) if item.name in dtypes else item
        for item in items
    ]


def _describe(item: NamedTensor) -> Weight:
    dtype = str(item.tensor.dtype).removeprefix("torch.")
    return Weight(item.name, dtype, list(item.tensor.shape), "", 0.0, 0, item.buffer, item.replicated, item.moves)


def _add_up(tensor: Tensor, total: Tensor, masked: bool) -> None:
    """`total` gets the hash, and as float64 the count of non-finite values and the sum of squares."""
    done = 0
    for rows in _chunks(torch.view_as_real(tensor) if tensor.is_complex() else tensor):
        fingerprints = fingerprint(rows if rows.dtype in _FLOATS else rows.view(torch.uint8), masked=masked)
        # Each row's hash has an odd multiplier of its own, so that their order counts.
        odd = torch.arange(2 * done + 1, 2 * (done + len(rows)), 2, device=rows.device)
        total[0].add_((fingerprints[:, 0] * odd).sum())
        norms = fingerprints.view(torch.float32)[:, _NORM].double()
        counts = fingerprints.view(torch.int16)[:, _NONFINITE].int() & 0xFFFF
        total[1:].view(torch.float64).add_(torch.stack([counts.sum().double(), norms.square().sum()]))
        done += len(rows)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Its rows in order, whatever its strides. Only a chunk is ever copied."""
    if tensor.dim() > 2 and not tensor.is_contiguous():
        for part in tensor:
            yield from _chunks(part)
    elif tensor.numel():
        rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
        for chunk in torch.split(rows, max(1, min(_CHUNK_ROWS, _CHUNK_ELEMENTS // rows.shape[1]))):
            yield chunk.contiguous().view(-1).view(chunk.shape)  # a row of one element may have any stride
