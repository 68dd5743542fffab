"""The layer-by-position heat map."""

import math
from collections import defaultdict
from collections.abc import Sequence

from tapreport.analyze.result.charts import HeatCell, HeatMap
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import percent

from .grid import Cell, ChartView, Grid, Lanes, Look
from .text import fitted

_MOST_LANES = 110
# The top of each class, as a multiple of the noise.
_STEPS = {"low": 0.1, "near": 1, "over": 3, "high": 10, "gross": math.inf}
_MEANINGS = {
    "": "not compared",
    "same": "identical",
    "low": "under 0.1 of the noise",
    "near": "within the noise",
    "over": "1 to 3 times the noise",
    "high": "3 to 10 times",
    "gross": "over 10 times",
}
# These are in the legend only when they are on the map.
_RARE = {
    "unbounded": "differs, with no bound to judge by",
    "unsized": "hashes differ",
    "nonfinite": "non-finite",
    "at-first": "first fault",
    "at-fault": "later fault",
}


class HeatSection:
    def __init__(self, heat: HeatMap, findings: Sequence[Finding]) -> None:
        """The map reaches every finding, even where nothing was compared."""
        self._heat = heat
        for finding in findings:
            if self._index(finding) is not None and finding.pos is not None:
                heat.columns.reach(finding.pos)
        groups = defaultdict(list)
        for index, checkpoint in enumerate(heat.checkpoints):
            groups[checkpoint.name if checkpoint.layer is None else f"L{checkpoint.layer}"].append(index)
        self._lanes = Lanes(groups, _MOST_LANES)
        self._grid = Grid("heat", "position", self._lanes.labels, heat.columns.spans())
        self._names = {checkpoint.name: fitted(checkpoint.name, 40) for checkpoint in heat.checkpoints}
        self._used: set[str] = set()

    def link(self, finding: Finding, first: bool) -> str | None:
        if (index := self._index(finding)) is None or finding.pos is None:
            return None
        self._used.add("at-first" if first else f"at-{finding.severity}")
        return self._grid.link((self._lanes.of[index], finding.pos // self._heat.columns.width), finding, first)

    def view(self) -> ChartView:
        heading = "Divergence against noise"
        if self._heat.columns.ends is None:
            return ChartView(heading, "No two rows could be compared.")
        grid = self._grid.view(self._look)
        usual = {css: _MEANINGS[css] for css in (("", "same") if "unsized" in self._used else _MEANINGS)}
        legend = usual | {css: meaning for css, meaning in _RARE.items() if css in self._used}
        return ChartView(
            heading,
            f"{self._heat.caption} Each cell shows the worst row and checkpoint that was measured.",
            grid,
            legend,
        )

    def _index(self, finding: Finding) -> int | None:
        if finding.pos is None or (finding.checkpoint is None and finding.layer is None):
            return None
        return self._heat.index_of(finding.checkpoint or f"L{finding.layer}", finding.layer)

    def _look(self, at: Cell) -> Look:
        if (cell := self._heat.cell(at[1], self._lanes.members[at[0]])) is None:
            return "", ""
        css, size = _grade(cell)
        self._used.add(css)
        return css, size if css == "same" else f"{self._names[cell.checkpoint]}: {size}"


def _grade(cell: HeatCell) -> Look:
    if cell.distance == 0:
        return "same", "identical"
    if math.isinf(cell.distance):
        return "nonfinite", "non-finite"
    if cell.noise <= 0:
        return "unsized", "hashes differ"
    if not math.isfinite(cell.noise):
        return "unbounded", f"{percent(cell.distance)}, no bound"
    css = next(css for css, top in _STEPS.items() if cell.distance <= top * cell.noise)
    return css, f"{percent(cell.distance)}, noise {percent(cell.noise)}"
