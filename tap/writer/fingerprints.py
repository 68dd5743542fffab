"""A step's fingerprints as the device wrote them. Their sketches are not read until they are needed."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.fingerprints import PACKED, SKETCH, Fingerprints, pack

# A sketch as plain bytes, which numpy copies many times faster than its fields.
_FLAT = np.dtype([(name, f"V{SKETCH.itemsize}" if name == "sketch" else PACKED[name]) for name in PACKED.names or ()])


class _EncodedLate:
    def __init__(self, packed: NDArray[Any]) -> None:
        self._packed = packed

    def __getitem__(self, part: slice) -> str:
        return pack(np.ascontiguousarray(self._packed.view(_FLAT)["sketch"]))[part]


class PackedFingerprints(Fingerprints):
    """All but its hashes and counts are valid only while the ring holds the step."""

    _packed: NDArray[Any]

    def __init__(self, packed: NDArray[Any]) -> None:
        super().__init__(packed["hash"].copy(), packed["nonfinite"].copy(), _EncodedLate(packed))
        vars(self)["_packed"] = packed

    @cached_property
    def sketches(self) -> NDArray[Any]:
        return self._packed["sketch"]

    def sketch(self, row: int) -> NDArray[Any]:
        return np.array(self._packed["sketch"][row])
