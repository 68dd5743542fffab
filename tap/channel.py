"""Carries a step's tensors from a fixed device buffer to a host ring, without waiting for the device."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ALIGN = 16


@dataclass(frozen=True)
class _Entry:
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.end].view(self.dtype).view(self.shape)


@dataclass
class Parcel:
    """One step's place in the ring. The writer sets `released` when it has read it."""

    start: int
    data: Tensor
    entries: dict[str, _Entry]
    copied: Any  # a device event, or None on a CPU
    released: bool = False

    def arrived(self) -> bool:
        return self.copied is None or bool(self.copied.query())

    def open(self) -> dict[str, Tensor]:
        """Views into the ring, good until the parcel is released."""
        return {name: entry.view(self.data) for name, entry in self.entries.items()}


class Channel:
    """Only the engine's thread calls this."""

    def __init__(self, device: torch.device, step_bytes: int, ring_bytes: int) -> None:
        self._buffer = torch.empty(step_bytes, dtype=torch.uint8, device=device)
        self._ring = torch.empty(ring_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type != "cpu")
        self._in_flight: deque[Parcel] = deque()
        self.clear()

    def clear(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._used = 0

    def claim(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """Room in the device buffer, or None when it is full. The step's first claim is at a fixed address."""
        entry = _Entry(self._used, shape, dtype)
        end = -(-entry.end // _ALIGN) * _ALIGN
        if end > len(self._buffer):
            return None
        self._entries[name], self._used = entry, end
        return entry.view(self._buffer)

    def put(self, name: str, tensor: Tensor) -> bool:
        room = self.claim(name, tuple(tensor.shape), tensor.dtype)
        if room is not None:
            room.copy_(tensor)
        return room is not None

    def send(self) -> Parcel | None:
        """Starts the one copy to the host. None means that the ring is full."""
        start = self._reserve(self._used)
        if start is None:
            return None
        data = self._ring[start : start + self._used]
        data.copy_(self._buffer[: self._used], non_blocking=True)
        copied = None
        if self._buffer.device.type != "cpu":
            copied = torch.Event(self._buffer.device)
            copied.record()
        self._in_flight.append(Parcel(start, data, self._entries, copied))
        return self._in_flight[-1]

    def _reserve(self, size: int) -> int | None:
        while self._in_flight and self._in_flight[0].released:
            self._in_flight.popleft()
        if not self._in_flight:
            return 0 if size <= len(self._ring) else None
        oldest, newest = self._in_flight[0], self._in_flight[-1]
        end = newest.start + len(newest.data)
        if newest.start < oldest.start:  # wrapped round
            return end if end + size <= oldest.start else None
        if end + size <= len(self._ring):
            return end
        return 0 if size <= oldest.start else None
