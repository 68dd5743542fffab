"""Carries a step's tensors from a fixed device buffer to a ring on the host, without waiting for the device."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import torch
from torch import Tensor

from tapreport.tap.kernels.descs import copies_asynchronously
from tapreport.tap.messages.ring import Bytes, RingSlice, TensorSlot
from tapreport.tap.messages.shared import SharedRing

ALIGN = 16
_STRIDE = 1 << 13
_PINNED: list[Bytes] = []


def aligned(size: int, multiple: int = ALIGN) -> int:
    return -(-size // multiple) * multiple


class CannotPinError(RuntimeError):
    """A copy to the shared ring would wait for the device."""


def _pin(memory: Bytes, device: torch.device) -> None:
    """For the life of the process: a copy may still be on its way when the recorder closes."""
    cause = f"{device.type} has no way to pin shared memory"
    if device.type == "cuda":
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if not (code := int(runtime.cudaHostRegister(memory.ctypes.data, len(memory), 0))):
            _PINNED.append(memory)
            return
        with suppress(RuntimeError):  # or the engine's next launch would raise this error
            torch.zeros(1, device=device).add_(1)
        cause = f"cudaHostRegister returned error {code} for {len(memory) >> 20} MB of shared memory"
    raise CannotPinError(f"{cause}, and without that every step would wait for the device")


@lru_cache(4096)
def _slot(start: int, shape: tuple[int, ...], dtype: torch.dtype) -> TensorSlot:
    return TensorSlot(start, start + math.prod(shape) * dtype.itemsize, tuple(shape), str(dtype).removeprefix("torch."))


class D2HRing:
    """Only the engine's thread calls this."""

    def __init__(self, device: torch.device, step_bytes: int, ring_bytes: int, shared: bool = False) -> None:
        """Unless it is `shared` with another process, `send` waits for the device."""
        self.buffer = torch.empty(aligned(step_bytes), dtype=torch.uint8, device=device)
        self._typed = {dtype: self.buffer.view(dtype) for dtype in (torch.int32, torch.int64, torch.float32)}
        self.host = SharedRing.create(aligned(ring_bytes), shared)  # what the writer reads
        self._is_async = shared and copies_asynchronously(device)
        if self._is_async:
            _pin(self.host.memory, device)
        ring, self._arrived = torch.from_numpy(self.host.bytes), torch.from_numpy(self.host.arrived)
        self._sent = torch.zeros(1, dtype=torch.int64, device=device)
        self._room, self._ring_room = aligned(step_bytes), len(ring)
        self.used = 0  # bytes of the device buffer
        self._written = self._read = 0  # ring offsets
        self._view = lru_cache(1024)(self._make_view)  # most steps are laid out like an earlier one
        self._copy = self._copier(ring)

    def _copier(self, ring: Tensor) -> Callable[[int, int, int], object]:
        """It takes the start in the ring, and the start and the end in the device buffer."""
        source = lru_cache(64)(lambda start, end: self.buffer[start:end])
        return lambda at, start, end: ring[at : at + end - start].copy_(source(start, end), non_blocking=self._is_async)

    def clear(self) -> None:
        self.used = 0

    def round_up(self) -> None:
        """After a tensor that grows from step to step, so that those after it seldom move and keep their views."""
        self.used = min(aligned(self.used, _STRIDE), self._room)

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype, start: int | None = None) -> TensorSlot | None:
        """Room in the device buffer, or None when it is full. A step's first slot is at the buffer's start."""
        slot = _slot(self.used if start is None else start, shape, dtype)
        if (end := aligned(slot.end)) > self._room:
            return None
        self.used = end
        return slot

    def claim(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[TensorSlot, Tensor]:
        """The same with a view on it, for what must not be left out."""
        self.used, claimed = self._view(self.used, shape, dtype)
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

    def send(self, start: int = 0, end: int | None = None, spare: int = 0) -> RingSlice | None:
        """Starts one copy to the host, by default of all that was claimed. None means that the ring is full.

        It counts as full if less than `spare` bytes would be left.
        """
        size = aligned((self.used if end is None else end) - start)
        offset, is_empty = self._written, self._read == self._written
        # A slice is never split. An empty ring starts again at its front, so that little of it is ever resident.
        if is_empty or offset % self._ring_room + size > self._ring_room:
            offset = aligned(offset, self._ring_room)
        if is_empty:
            self._read = self._written = offset
        if offset + size + spare - self._read > self._ring_room:
            return None
        self._copy(offset % self._ring_room, start, start + size)
        self._written = offset + size
        if self._is_async:  # copies of one stream arrive in order
            self._arrived.copy_(self._sent.fill_(self._written), non_blocking=True)
        else:
            self.host.arrived[0] = self._written
        return RingSlice(offset, size)

    def release_all(self) -> None:
        """The writer is gone."""
        self._read = self._written

    def release(self, offset: int) -> None:
        """The writer has read everything before `offset`."""
        if offset > self._read:
            self._read = offset
