"""An array in a temporary file. It is read and not mapped, as mapped pages would count as the process's memory."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.types import Ints

_AT_ONCE = 1 << 15  # rows


class DiskArray:
    """[rows, width]."""

    def __init__(self, dtype: "np.dtype[Any]", width: int = 1) -> None:
        self._dtype, self._width, self._length = dtype, width, 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this does)
        weakref.finalize(self, self._file.raw.close)

    def __len__(self) -> int:
        return self._length

    def append(self, rows: NDArray[Any]) -> None:
        self._file.write(rows.tobytes())
        self._file.flush()
        self._length += len(rows)

    def take(self, rows: Ints, columns: list[int]) -> NDArray[Any]:
        first, end = min(columns, default=0), max(columns, default=-1) + 1
        descriptor, size = self._file.fileno(), (end - first) * self._dtype.itemsize
        offsets = (rows * self._width + first) * self._dtype.itemsize
        data = bytearray().join([os.pread(descriptor, size, offset) for offset in offsets.tolist()])
        found = np.frombuffer(data, self._dtype).reshape(len(rows), end - first)
        return found if columns == list(range(first, end)) else found[:, np.array(columns) - first]

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[tuple[int, NDArray[Any]]]:
        """Of an array with one column: a few rows at a time, with the number of the first."""
        end, size = self._length if end is None else end, self._dtype.itemsize
        for first in range(start, end, _AT_ONCE):
            data = os.pread(self._file.fileno(), min(_AT_ONCE, end - first) * size, first * size)
            yield first, np.frombuffer(data, self._dtype)
