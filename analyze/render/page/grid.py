"""The table that the heat map and the strip share: lanes down the side, columns along an axis."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import shortened

T = TypeVar("T")
Span = tuple[int, int]
Cell = tuple[int, int]  # lane, column
Look = tuple[str, str]  # a cell's class, and its tooltip

_TICKS = 8


class CellView(NamedTuple):
    css: str
    title: str
    mark: str = ""  # the class of a cell that a finding links to
    id: str = ""


class GridView(NamedTuple):
    id: str
    axis: str
    columns: int
    ticks: list[tuple[int, int]]  # a number, and the columns that it spans
    lanes: list[tuple[str, list[CellView]]]


class ChartView(NamedTuple):
    heading: str
    caption: str
    grid: GridView | None = None
    legend: Mapping[str, str] = {}  # the meaning of each class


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

    def view(self, look: Callable[[Cell], Look]) -> GridView:
        firsts = [first for first, _ in self._spans.values()]
        every = 1 if len(firsts) <= 2 * _TICKS else -(-len(firsts) // _TICKS)
        ticks = [(firsts[i], len(firsts[i : i + every])) for i in range(0, len(firsts), every)]
        lanes = [
            (shortened(label, 40), [self._cell((lane, column), look) for column in self._spans])
            for lane, label in enumerate(self._labels)
        ]
        return GridView(self._name, self._axis, len(firsts), ticks, lanes)

    def _id(self, cell: Cell) -> str:
        return f"{self._name}-{cell[0]}-{cell[1]}"

    def _cell(self, cell: Cell, look: Callable[[Cell], Look]) -> CellView:
        css, tooltip = look(cell)
        first, last = self._spans[cell[1]]
        where = f"{self._axis} {first}" if first == last else f"{self._axis}s {first}-{last}"
        if (mark := self._marks.get(cell)) is None:
            return CellView(css, tooltip and f"{where} · {tooltip}")
        title = " · ".join(filter(None, [where, tooltip or self._labels[cell[0]], "first fault" * (mark == "first")]))
        return CellView(css, title, f"at-{mark}", self._id(cell))
