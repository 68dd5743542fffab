"""One tensor's line of a scan: the same fields in JSON and in CSV."""

import math
from dataclasses import dataclass

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.weights.findings import fault, note
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import Index, earliest
from tapreport.analyze.weights.values.finite import NonFinite

from .histogram import bars
from .summary import HUGE, Summary


@dataclass(frozen=True)
class Row:
    tensor: str
    file: str | None
    shape: Index
    dtype: str
    elements: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int
    zeros: int
    large: int
    huge: int
    first_bad: Index | None
    first_nonfinite: Index | None
    first_huge: Index | None
    first_large: Index | None
    histogram: str
    bin_start: float | None
    bin_width: float | None
    bin_counts: Index

    @classmethod
    def of(cls, tensor: Tensor, summary: Summary) -> "Row":
        moments = summary.moments
        counts = moments.histogram.counts if moments else ()
        return cls(
            tensor.name,
            tensor.file_at(),
            tensor.shape,
            tensor.dtype.name,
            tensor.elements,
            min=moments.low if moments else None,
            max=moments.high if moments else None,
            mean=moments.mean if moments else None,
            std=math.sqrt(moments.squares / moments.count) if moments else None,
            **{name: value for name, value in vars(summary).items() if name != "moments"},
            first_bad=earliest(summary.first_nonfinite, summary.first_huge),
            histogram=bars(list(counts)),
            bin_start=moments.histogram.start if moments else None,
            bin_width=moments.histogram.width if moments else None,
            bin_counts=counts,
        )

    def findings(self, tensor: Tensor, large: float, is_state: bool, may_be_large: bool) -> list[Finding]:
        found = []
        if self.nan or self.inf:
            found.append(NonFinite(self.nan, self.inf, self.first_nonfinite).finding(tensor, is_state))
        if self.huge:
            found.append(self._above(tensor, "huge", HUGE, self.huge, self.first_huge))
        elif self.large and not (is_state or may_be_large):
            found.append(self._above(tensor, "large", large, self.large, self.first_large))
        return found

    def _above(self, tensor: Tensor, size: str, bound: float, number: int, first: Index | None) -> Finding:
        extreme, index = max(self.min or 0, self.max or 0, key=abs), list(first or ())
        return (fault if size == "huge" else note)(
            f"{size}_weight",
            f"{self.tensor} reaches {extreme:.4g}",
            f"{self.tensor} has {number:,} of {self.elements:,} values above {bound:g} in magnitude, "
            f"the first at {index}. The largest is {extreme:.4g}.",
            tensor=self.tensor,
            file=tensor.file_at(first),
            evidence={"count": number, "index": index, "largest": extreme},
        )
