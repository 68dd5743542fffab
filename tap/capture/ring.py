"""Carries a step's tensors from a fixed device buffer to a ring on the host, without waiting for the device."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tapreport.tap.kernels.descs import copies_asynchronously
from tapreport.tap.messages.ring import Bytes, RingSlice, TensorSlot

ALIGN = 16
_STRIDE = 1 << 13


def aligned(size: int, multiple: int = ALIGN) -> int:
    return -(-size // multiple) * multiple


def record_event(device: torch.device) -> Any:
    """An event after the work queued so far. None where copies to the host are done when they return."""
    if not copies_asynchronously(device):
        return None
    event = torch.Event(device)
    event.record()
    return event


@lru_cache(4096)
def _slot(start: int, shape: tuple[int, ...], dtype: torch.dtype) -> TensorSlot:
    return TensorSlot(start, start + math.prod(shape) * dtype.itemsize, tuple(shape), str(dtype).removeprefix("torch."))


class D2HRing:
    """Only the engine's thread calls this."""

    def __init__(self, device: torch.device, step_bytes: int, ring_bytes: int) -> None:
        self.buffer = torch.empty(aligned(step_bytes), dtype=torch.uint8, device=device)
        self._typed = {dtype: self.buffer.view(dtype) for dtype in (torch.int32, torch.int64, torch.float32)}
        self._is_async = copies_asynchronously(device)
        ring = torch.empty(ring_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._is_async)
        self.host: Bytes = ring.numpy()  # what the writer reads
        self._room, self._ring_room = aligned(step_bytes), ring_bytes
        self._used = 0  # bytes of the device buffer
        self._written = self._read = 0  # ring offsets
        self._view = lru_cache(1024)(self._make_view)  # most steps are laid out like an earlier one
        self._ends_of_copy = lru_cache(64)(lambda start, size: (ring[start : start + size], self.buffer[:size]))

    def clear(self) -> None:
        self._used = 0

    def round_up(self) -> None:
        """After a tensor that grows from step to step, so that those after it seldom move and keep their views."""
        self._used = min(aligned(self._used, _STRIDE), self._room)

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype, start: int | None = None) -> TensorSlot | None:
        """Room in the device buffer, or None when it is full. A step's first slot is at the buffer's start."""
        slot = _slot(self._used if start is None else start, shape, dtype)
        if (end := aligned(slot.end)) > self._room:
            return None
        self._used = end
        return slot

    def claim(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[TensorSlot, Tensor]:
        """The same with a view on it, for what must not be left out."""
        self._used, claimed = self._view(self._used, shape, dtype)
        return claimed

    def _make_view(
        self, start: int, shape: tuple[int, ...], dtype: torch.dtype
    ) -> tuple[int, tuple[TensorSlot, Tensor]]:
        slot = _slot(start, shape, dtype)
        if slot.end > self._room:
            raise MemoryError("the step's numbers do not fit their buffer")
        if dtype not in self._typed:
            self._typed[dtype] = self.buffer.view(dtype)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return aligned(slot.end), (slot, self._typed[dtype].as_strided(shape, strides, start // dtype.itemsize))

    def send(self) -> RingSlice | None:
        """Starts the one copy to the host. None means that the ring is full."""
        offset, size, is_empty = self._written, self._used, self._read == self._written
        # A slice is never split. An empty ring starts again at its front, so that little of it is ever resident.
        if is_empty or offset % self._ring_room + size > self._ring_room:
            offset = aligned(offset, self._ring_room)
        if is_empty:
            self._read = self._written = offset
        if offset + size - self._read > self._ring_room:
            return None
        host, device = self._ends_of_copy(offset % self._ring_room, size)
        host.copy_(device, non_blocking=self._is_async)
        self._written = offset + size
        return RingSlice(offset, size)

    def release(self, offset: int) -> None:
        """The writer has read everything before `offset`."""
        if offset > self._read:
            self._read = offset
