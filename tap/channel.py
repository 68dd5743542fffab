"""Carries a step's tensors from a fixed device buffer to a host ring, without waiting for the device."""

import math
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGN = 16
_STRIDE = 1 << 13


def aligned(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


class Entry(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Parcel:
    """One step's place in the ring. The writer sets `released` when it has read it."""

    start: int
    data: Tensor
    entries: dict[str, Entry]
    copied: Any  # a device event, or None on a CPU
    released: bool = False

    def arrived(self) -> bool:
        return self.copied is None or bool(self.copied.query())

    def tensors(self) -> dict[str, Tensor]:
        """Views into the ring, good until the parcel is released."""
        return {name: self.data[e.start : e.end].view(e.dtype).view(e.shape) for name, e in self.entries.items()}

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The same, for types that numpy has."""
        data = self.data.numpy()
        return {name: np.ndarray(e.shape, _in_numpy(e.dtype), data, e.start) for name, e in self.entries.items()}


@lru_cache
def _in_numpy(dtype: torch.dtype) -> Any:
    return np.dtype(str(dtype).removeprefix("torch."))


class Channel:
    """Only the engine's thread calls this."""

    def __init__(self, device: torch.device, step_bytes: int, ring_bytes: int) -> None:
        self.buffer = torch.empty(aligned(step_bytes), dtype=torch.uint8, device=device)
        self._typed = {dtype: self.buffer.view(dtype) for dtype in (torch.int32, torch.int64, torch.float32)}
        self._has_events = device.type in ("cuda", "xpu")
        self._ring = torch.empty(ring_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._has_events)
        self._room, self._ring_room = aligned(step_bytes), ring_bytes
        self._in_flight: deque[Parcel] = deque()
        self._view = lru_cache(1024)(self._make_view)  # most steps are laid out like an earlier one
        self._ends_of_copy = lru_cache(64)(lambda start, size: (self._ring[start : start + size], self.buffer[:size]))
        self.clear()

    def clear(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._used = 0

    def round_up(self) -> None:
        """After an entry that grows from step to step, so that those after it seldom move and keep their views."""
        self._used = min(-(-self._used // _STRIDE) * _STRIDE, self._room)

    def reserve(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, start: int | None = None) -> Entry | None:
        """Room in the device buffer, or None when it is full. A step's first room is at the buffer's start."""
        entry = Entry(self._used if start is None else start, shape, dtype)
        end = aligned(entry.end)
        if end > self._room:
            return None
        self._entries[name], self._used = entry, end
        return entry

    def claim(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The same as a tensor, for what must not be left out."""
        self._entries[name], self._used, view = self._view(self._used, shape, dtype)
        return view

    def _make_view(self, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Entry, int, Tensor]:
        entry = Entry(start, tuple(shape), dtype)
        if entry.end > self._room:
            raise MemoryError("the step's numbers do not fit their buffer")
        if dtype not in self._typed:
            self._typed[dtype] = self.buffer.view(dtype)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return entry, aligned(entry.end), self._typed[dtype].as_strided(shape, strides, start // dtype.itemsize)

    def send(self) -> Parcel | None:
        """Starts the one copy to the host. None means that the ring is full."""
        start = self._place_in_ring(self._used)
        if start is None:
            return None
        data, source = self._ends_of_copy(start, self._used)
        data.copy_(source, non_blocking=self._has_events)
        copied = None
        if self._has_events:
            copied = torch.Event(self.buffer.device)
            copied.record()
        self._in_flight.append(Parcel(start, data, self._entries, copied))
        return self._in_flight[-1]

    def _place_in_ring(self, size: int) -> int | None:
        while self._in_flight and self._in_flight[0].released:
            self._in_flight.popleft()
        if not self._in_flight:
            return 0 if size <= self._ring_room else None
        oldest, newest = self._in_flight[0], self._in_flight[-1]
        end = newest.start + newest.data.numel()
        if newest.start < oldest.start:  # wrapped round
            return end if end + size <= oldest.start else None
        if end + size <= self._ring_room:
            return end
        return 0 if size <= oldest.start else None
