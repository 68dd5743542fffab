"""The table that the heat map and the strip share: lanes down the side, columns along an axis."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from ...findings import Finding
from ...phrases import shortened
from .markup import Markup, tag

T = TypeVar("T")
Span = tuple[int, int]
Cell = tuple[int, int]  # lane, column
Look = tuple[str, str]  # a cell's class, and its tooltip

_TICKS = 8
_GLYPHS = {"first": "✕", "fault": "●"}


class Lanes(Generic[T]):
    """Named groups of things. Neighbours share a lane when there are too many."""

    def __init__(self, groups: Mapping[str, Sequence[T]], most: int) -> None:
        names = list(groups)
        size = max(1, -(-len(names) // most))
        runs = [names[start : start + size] for start in range(0, len(names), size)]
        self.labels = [run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
        self.members = [[member for name in run for member in groups[name]] for run in runs]
        self.of: dict[Hashable, int] = {member: lane for lane, members in enumerate(self.members) for member in members}


class Grid:
    def __init__(self, name: str, axis: str, labels: list[str], spans: dict[int, Span]) -> None:
        self._name, self._axis, self._labels, self._spans = name, axis, labels, spans
        self._marks: dict[Cell, str] = {}

    def link(self, cell: Cell, finding: Finding, first: bool) -> str:
        """Marks the cell as a finding's, and returns its address."""
        if self._marks.get(cell, "note") == "note":
            self._marks[cell] = "first" if first else finding.severity
        return f"#{self._id(cell)}"

    def draw(self, look: Callable[[Cell], Look]) -> Markup:
        rows = (
            tag("tr", tag("th", shortened(label, 40), scope="row"), (self._cell((lane, c), look) for c in self._spans))
            for lane, label in enumerate(self._labels)
        )
        widths = tag("colgroup", css="labels"), tag("colgroup", span=len(self._spans))
        style = f"--columns:{len(self._spans)};--lanes:{len(self._labels)}"
        table = tag("table", widths, tag("thead", self._ticks()), tag("tbody", rows), css="grid", style=style)
        return tag("div", table, css="scroll", id=self._name)

    def _id(self, cell: Cell) -> str:
        return f"{self._name}-{cell[0]}-{cell[1]}"

    def _cell(self, cell: Cell, look: Callable[[Cell], Look]) -> Markup:
        css, tooltip = look(cell)
        first, last = self._spans[cell[1]]
        where = f"{self._axis} {first}" if first == last else f"{self._axis}s {first}-{last}"
        if (mark := self._marks.get(cell)) is None:
            return tag("td", css=css, title=tooltip and f"{where} · {tooltip}")
        glyph = tag("b", _GLYPHS[mark]) if mark in _GLYPHS else None
        title = " · ".join(filter(None, [where, tooltip or self._labels[cell[0]], "first fault" * (mark == "first")]))
        return tag("td", glyph, css=f"{css} at-{mark}".strip(), id=self._id(cell), title=title)

    def _ticks(self) -> Markup:
        firsts = [first for first, _ in self._spans.values()]
        every = 1 if len(firsts) <= 2 * _TICKS else -(-len(firsts) // _TICKS)
        ticks = (tag("th", str(firsts[i]), colspan=len(firsts[i : i + every])) for i in range(0, len(firsts), every))
        return tag("tr", tag("th", self._axis), ticks)


def legend(entries: Mapping[str, str]) -> Markup:
    """`entries` gives each class its meaning."""
    keys = (
        tag("li", tag("span", tag("b", _GLYPHS.get(css.removeprefix("at-"))), css=f"swatch {css}"), meaning)
        for css, meaning in entries.items()
    )
    return tag("ul", keys, css="legend")
