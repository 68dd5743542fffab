"""Fingerprints as they are stored: 48 bytes each, which base64 makes 64."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pybase64
from numpy.typing import NDArray

from .types import Floats, Hashes

SUMS = 16
# A sum of randomly signed elements has the row's norm as its deviation, so int16 reaches 8 deviations.
UNITS_PER_NORM = 4096

# What the file holds beside the hash and the count. `peak` is a fraction of `norm`.
SKETCH = np.dtype([("norm", "<f4"), ("peak", "<f2"), ("sums", "<i2", SUMS)])
# What the device writes.
PACKED = np.dtype([("hash", "<u8"), ("sketch", SKETCH), ("nonfinite", "<u2")])
PACKED_WORDS = PACKED.itemsize // 8
# A fingerprint in plain units, as it is compared. A hash of 0 is not taken. `parts` is above 1 where each rank holds a
# part that is no slice of the whole, such as a partial sum, and which compares only with as many parts.
CELL = np.dtype(
    [("hash", "<u8"), ("nonfinite", "<u4"), ("parts", "<u4"), ("norm", "<f4"), ("peak", "<f4"), ("sums", "<f4", SUMS)]
)
Cells = NDArray[Any]
LARGEST = float(np.finfo(np.float32).max)


class Text(Protocol):
    """A string, or one that is still in its file."""

    def __getitem__(self, part: slice, /) -> str: ...


def pack(array: NDArray[Any]) -> str:
    return pybase64.b64encode_as_string(array.tobytes())


def unpack(text: str | bytes, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.frombuffer(pybase64.b64decode(text, validate=True), dtype).reshape(shape)


def packed_length(size: int) -> int:
    return -(-size // 3) * 4


@dataclass(frozen=True)
class Fingerprints:
    """One step's fingerprints, [rows, checkpoints]. A hash of 0 means that none was taken."""

    hashes: Hashes
    nonfinite: NDArray[np.uint16]
    packed_sketches: Text

    def to_json(self) -> dict[str, str]:
        counts = {"nonfinite": pack(self.nonfinite)} if self.nonfinite.any() else {}
        return {"hash": pack(self.hashes), **counts, "sketch": self.packed_sketches[:]}

    @cached_property
    def sketches(self) -> NDArray[Any]:
        return unpack(self.packed_sketches[:], SKETCH, self.hashes.shape)

    @cached_property
    def complete(self) -> bool:
        """Whether every row has every fingerprint."""
        return int(np.count_nonzero(self.hashes)) == self.hashes.size

    def digests(self) -> Hashes:
        """One number for each row, equal only if all its fingerprints are."""
        return self._digests

    @cached_property
    def _digests(self) -> Hashes:
        return np.asarray(np.einsum("rc->r", self.hashes))  # `sum` is several times slower on short rows

    def norms(self, row: int) -> Floats:
        return np.asarray(self.sketch(row)["norm"], np.float64)

    def sums(self, column: int, count: int) -> NDArray[Any]:
        """One checkpoint's first `count`, for each row, in plain units."""
        sketches = self.sketches[:, column]
        return np.asarray(sketches["sums"][:, :count] * (sketches["norm"].astype(np.float64) / UNITS_PER_NORM)[:, None])

    def cells(self) -> Cells:
        return _cells(self.hashes, self.nonfinite, self.sketches)

    @cached_property
    def _decoded(self) -> dict[int, NDArray[Any]]:
        return {}

    def sketch(self, row: int) -> NDArray[Any]:
        """Decodes that row alone. Base64 can be cut only at every third byte."""
        row = range(len(self.hashes))[row]
        if row not in self._decoded:
            width = self.hashes.shape[1]
            start, size = row * width * SKETCH.itemsize, width * SKETCH.itemsize
            data = pybase64.b64decode(self.packed_sketches[start // 3 * 4 : packed_length(start + size)])
            self._decoded[row] = np.frombuffer(data, SKETCH, width, start % 3)
        return self._decoded[row]


def cells_of(rows: Sequence[tuple[Fingerprints, int]]) -> Cells:
    """[rows, checkpoints], for single rows of any steps. The steps' other sketches are not read."""
    hashes, nonfinite = np.array([own.hashes[r] for own, r in rows]), np.array([own.nonfinite[r] for own, r in rows])
    return _cells(hashes, nonfinite, np.array([own.sketch(row) for own, row in rows]))


def _cells(hashes: Hashes, nonfinite: NDArray[np.uint16], sketches: NDArray[Any]) -> Cells:
    cells, norms = np.empty(hashes.shape, CELL), sketches["norm"]
    cells["hash"], cells["nonfinite"], cells["parts"], cells["norm"] = hashes, nonfinite, 1, norms
    with np.errstate(all="ignore"):
        cells["peak"] = sketches["peak"] * norms
        cells["sums"] = (sketches["sums"] * (norms / UNITS_PER_NORM)[..., None]).clip(-LARGEST, LARGEST)
    return cells
