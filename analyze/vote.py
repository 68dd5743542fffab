"""Finds the odd rank out."""

from collections.abc import Mapping
from dataclasses import dataclass

from .phrases import ranks_named


@dataclass(frozen=True)
class Split:
    """Ranks that disagree, in camps that agree among themselves, the largest first."""

    camps: list[list[int]]

    @property
    def has_majority(self) -> bool:
        return 2 * len(self.camps[0]) > sum(map(len, self.camps))

    @property
    def suspects(self) -> list[int]:
        return sorted(rank for camp in self.camps[self.has_majority :] for rank in camp)

    @property
    def odd_rank(self) -> int | None:
        return self.suspects[0] if self.has_majority else None

    def sides(self, values: Mapping[int, object] | None = None) -> str:
        """For example "rank 2 (7) against ranks 0, 1 and 3 (5)"."""
        camps = [*self.camps[1:], self.camps[0]] if self.has_majority else self.camps
        named = [ranks_named(camp) + (f" ({_brief(values[camp[0]])})" if values else "") for camp in camps]
        return " against ".join(named) + ("" if self.has_majority else ", with no majority")


def vote(values: Mapping[int, object]) -> Split | None:
    """None when all agree."""
    camps: list[list[int]] = []
    for rank, value in values.items():
        if camp := next((camp for camp in camps if values[camp[0]] == value), None):
            camp.append(rank)
        else:
            camps.append([rank])
    return Split(sorted(camps, key=len, reverse=True)) if len(camps) > 1 else None


def _brief(value: object) -> str:
    text = str(value)
    return text if len(text) <= 120 else f"{text[:117]}..."
