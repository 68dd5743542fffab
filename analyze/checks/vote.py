"""Finds the odd rank out."""

from collections.abc import Mapping
from dataclasses import dataclass

from tapreport.analyze.result.phrases import ranks_named


@dataclass(frozen=True)
class Disagreement:
    """Ranks that disagree, in groups that agree among themselves, the largest first."""

    groups: list[list[int]]

    @property
    def has_majority(self) -> bool:
        return 2 * len(self.groups[0]) > sum(map(len, self.groups))

    @property
    def suspects(self) -> list[int]:
        return sorted(rank for group in self.groups[self.has_majority :] for rank in group)

    @property
    def odd_rank(self) -> int | None:
        return self.suspects[0] if self.has_majority else None

    def sides(self, values: Mapping[int, object] | None = None) -> str:
        """For example "rank 2 (7) against ranks 0, 1 and 3 (5)"."""
        groups = [*self.groups[1:], self.groups[0]] if self.has_majority else self.groups
        named = [ranks_named(group) + (f" ({_brief(values[group[0]])})" if values else "") for group in groups]
        return " against ".join(named) + ("" if self.has_majority else ", with no majority")


def vote(values: Mapping[int, object]) -> Disagreement | None:
    """None when all agree."""
    groups: list[list[int]] = []
    for rank, value in values.items():
        if group := next((group for group in groups if values[group[0]] == value), None):
            group.append(rank)
        else:
            groups.append([rank])
    return Disagreement(sorted(groups, key=len, reverse=True)) if len(groups) > 1 else None


def _brief(value: object) -> str:
    text = str(value)
    return text if len(text) <= 120 else f"{text[:117]}..."
