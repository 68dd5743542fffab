"""A range of step numbers, as `--steps` and `VLLM_TAP_VECTORS` write it."""

import re
from dataclasses import dataclass
from typing import Self

_RANGE = re.compile("([0-9]{1,18})? ?([-\N{EN DASH}])? ?([0-9]{1,18})?")  # documents turn a hyphen into a dash


@dataclass(frozen=True)
class StepRange:
    """Both ends are included. An end of None is open."""

    first: int | None = None
    last: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _RANGE.fullmatch(" ".join(text.split()))
        low, dash, high = match.groups() if match else (None, None, None)
        if not (low or high) or (high and not dash):
            raise ValueError(f"{text!r} is not a step range: write A-B, A-, -B or A")
        first = int(low) if low else None
        last = (int(high) if high else None) if dash else first
        if first is not None and last is not None and first > last:
            raise ValueError(f"{text!r} ends before it starts")
        return cls(first, last)

    def __contains__(self, step: int) -> bool:
        return self.overlaps(step, step)

    def overlaps(self, first: int, last: int) -> bool:
        return (self.first is None or last >= self.first) and (self.last is None or first <= self.last)

    def __str__(self) -> str:
        if self.first is not None and self.first == self.last:
            return str(self.first)
        return "-".join("" if end is None else str(end) for end in (self.first, self.last))
