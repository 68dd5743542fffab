"""Finds NaN and infinity from the bits alone, at the speed of memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import listed
from tapreport.analyze.weights.dtypes import Array, Dtype
from tapreport.analyze.weights.findings import fault, note
from tapreport.analyze.weights.roles import is_optimizer_state
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import Box, Index, earliest, slices
from tapreport.analyze.weights.work import Job


@dataclass(frozen=True)
class NonFinite:
    nan: int = 0
    inf: int = 0
    first: Index | None = None

    def __add__(self, other: "NonFinite") -> "NonFinite":
        return NonFinite(self.nan + other.nan, self.inf + other.inf, earliest(self.first, other.first))

    def finding(self, tensor: Tensor, is_state: bool) -> Finding:
        """A best loss of infinity is ordinary, so progress state gets only a note."""
        what = listed(f"{number:,} {name}" for name, number in (("NaN", self.nan), ("Inf", self.inf)) if number)
        index = list(self.first or ())
        return (note if is_state and not is_optimizer_state(tensor) else fault)(
            "nonfinite_weight",
            f"{tensor.name} is not finite",
            f"{tensor.name} has {what} among {tensor.elements:,} values, the first at {index}.",
            tensor=tensor.name,
            file=tensor.file_at(self.first),
            evidence={"nan": self.nan, "inf": self.inf, "index": index},
        )


def finite_jobs(tensor: Tensor) -> Iterator[Job[NonFinite]]:
    return (Job(box.volume * tensor.dtype.size, partial(_check, tensor, box)) for box in tensor.tiles())


def _check(tensor: Tensor, box: Box) -> NonFinite:
    words, found = tensor.read(box), NonFinite()
    if _surely_finite(words, tensor.dtype):
        return found
    for start, part in slices(words):
        values = tensor.dtype.decode(part)
        if (bad := ~np.isfinite(values)).any():
            nan = int(np.count_nonzero(np.isnan(values)))
            found += NonFinite(nan, int(np.count_nonzero(bad)) - nan, box.index_of(start + int(bad.argmax())))
    return found


def _surely_finite(words: Array, dtype: Dtype) -> bool:
    if dtype.kind != "float" or dtype.specials == "none":
        return dtype.kind != "complex"
    signed, sign = words.view(f"<i{dtype.size}"), 1 << 8 * dtype.size - 1
    if dtype.specials == "sign_nan":
        return int(signed.min()) != -sign
    if not dtype.mantissa:
        return int(words.max()) != 255
    # The non-finite codes are the highest of each sign. Unsigned, a negative value is the maximum; signed, a positive.
    lowest = sign - (1 << dtype.mantissa if dtype.specials == "ieee" else 1)
    return int(signed.max()) < lowest and int(words.max()) < sign + lowest
