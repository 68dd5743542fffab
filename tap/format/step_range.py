"""A range of step numbers, as `--steps` and `VLLM_TAP_VECTORS` write it."""

import re
from collections.abc import Iterable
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


def join_stretches(stretches: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Each is a first and a last step. Those that touch become one, and empty ones are left out."""
    joined: list[tuple[int, int]] = []
    for first, last in sorted(stretches):
        if joined and first <= joined[-1][1] + 1:
            first, last = joined[-1][0], max(joined.pop()[1], last)
        if first <= last:
            joined.append((first, last))
    return joined
