"""The step-by-rank strip."""

from collections.abc import Iterable, Iterator

from tapreport.analyze.result.charts import Strip
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count

from .grid import Cell, ChartView, Grid, Lanes, Look

_MOST_LANES = 32
# The gravest last.
_MEANINGS = {"": "no record", "same": "recorded", "near": "note", "unbounded": "evidence missing", "high": "fault"}
_GRAVITY = list(_MEANINGS)


class StripSection:
    def __init__(self, strip: Strip) -> None:
        self._columns = strip.columns
        self._spans = strip.columns.spans()
        self._lanes = Lanes({f"rank {rank}": [rank] for rank in strip.ranks}, _MOST_LANES)
        self._grid = Grid("strip", "step", self._lanes.labels, self._spans)
        self._found: dict[Cell, str] = {}

    def watch(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Passes the findings on. All of them colour the strip, those that the page does not list too."""
        for finding in findings:
            css = "high" if finding.severity == "fault" else "unbounded" if finding.missing_evidence else "near"
            for cell in self._cells(finding):
                self._found[cell] = max(css, self._found.get(cell, ""), key=_GRAVITY.index)
            yield finding

    def link(self, finding: Finding, first: bool) -> str | None:
        cell = next(self._cells(finding), None)
        return cell and self._grid.link(cell, finding, first)

    def view(self) -> ChartView:
        heading = "Steps by rank"
        if not self._spans:
            return ChartView(heading, "No step was read.")
        return ChartView(heading, "", self._grid.view(self._look), _MEANINGS)

    def _cells(self, finding: Finding) -> Iterator[Cell]:
        """The first is the finding's own."""
        if self._columns.ends is None or (finding.step is None and finding.rank is None):
            return
        (low, high), width = self._columns.ends, self._columns.width
        last = finding.evidence.get("last_step", finding.step) if finding.missing_evidence else finding.step
        steps = (low, high) if finding.step is None or not isinstance(last, int) else (finding.step, last)
        start, end = (min(max(step, low), high) // width for step in steps)
        ranks = [rank for rank in (finding.rank, *(finding.ranks or ())) if rank in self._lanes.of]
        for lane in dict.fromkeys(self._lanes.of[rank] for rank in ranks) or range(len(self._lanes.labels)):
            yield from ((lane, column) for column in range(start, end + 1))

    def _look(self, cell: Cell) -> Look:
        counts = self._columns.values.get(cell[1])
        records = sum(counts[rank] for rank in self._lanes.members[cell[0]]) if counts else 0
        if css := self._found.get(cell):
            return css, f"{count(records, 'record')}, {_MEANINGS[css]}"
        return ("same", count(records, "record")) if records else ("", "")
