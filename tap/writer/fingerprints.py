"""A step's fingerprints as the device wrote them. Packing is most of their cost, so it waits until they are written."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.fingerprints import RAW, Fingerprints, pack, to_sketches

_HEAD = np.dtype(RAW.descr[:3])
_RAW_HEAD = np.dtype({"names": ["head"], "formats": [np.complex128], "itemsize": RAW.itemsize})  # the same 16 bytes


class _PackedLate:
    def __init__(self, raw: NDArray[Any]) -> None:
        self.raw = raw

    def __getitem__(self, part: slice) -> str:
        return pack(to_sketches(self.raw))[part]


class RawFingerprints(Fingerprints):
    """All but its hashes and counts are valid only while the ring holds the step."""

    def __init__(self, raw: NDArray[Any]) -> None:
        heads = raw.view(_RAW_HEAD)["head"].copy().view(_HEAD)  # so that the ring's memory is read once
        counts = heads["nonfinite"]
        nonfinite = (
            counts.clip(0, 65535).astype("<u2") if counts.view("<u4").max(initial=0) else np.zeros(raw.shape, "<u2")
        )
        super().__init__(heads["hash"].copy(), nonfinite, _PackedLate(raw))
        vars(self)["_raw"] = raw

    _raw: NDArray[Any]

    @cached_property
    def sketches(self) -> NDArray[Any]:
        return to_sketches(self._raw)

    def sketch(self, row: int) -> NDArray[Any]:
        return to_sketches(self._raw[row])

    def sums(self, column: int, count: int) -> NDArray[Any]:
        raw = self._raw[:, column]
        return np.asarray(raw["sums"][:, :count] * raw["peak"].astype(np.float64)[:, None])
