"""How a message points to tensors, which travel in a ring buffer and not in the message."""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
HELD_BYTES = 32 << 20  # the writer may keep so much of the last steps in the ring, as evidence of a later fault


class RingSlice(Struct, frozen=True):
    """One message's bytes. They stay valid until the writer's `Feedback` says that it has read them."""

    offset: int  # it only grows: the bytes are at this offset modulo the ring's size
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    def within(self, ring: Bytes) -> Bytes:
        return ring[self.offset % len(ring) :][: self.size]


class TensorSlot(NamedTuple):
    """Where a contiguous tensor lies in a `RingSlice`."""

    start: int
    end: int
    shape: tuple[int, ...]
    dtype: str  # as torch names it

    def array(self, data: Bytes) -> NDArray[Any]:
        """A view, for the types that numpy has."""
        return np.ndarray(self.shape, self.dtype, data, self.start)

    def shifted(self, by: int) -> "TensorSlot":
        return self._replace(start=self.start + by, end=self.end + by)

    def raw_rows(self, data: Bytes) -> Bytes:
        """A view of any type, as [rows, bytes]."""
        return data[self.start : self.end].reshape(self.shape[0], -1)
