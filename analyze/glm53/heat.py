"""Draws a glm53 tap's twins and ranks on the heat map. It judges nothing."""

from collections.abc import Collection

import numpy as np

from ..charts import HeatMap
from ..checks.base import Check
from ..findings import Coverage
from ..stream import Moment
from .ranks import is_replicated
from .record import Fields, Glm53Step, layer_of, stem


class Heat(Check[Glm53Step]):
    def see(self, moment: Moment[Glm53Step]) -> None:
        if (heat := self.context.heat) is None:
            return
        req = self.context.req
        for step in moment.records.values():
            for pair in step.pairs:
                if (req in pair["a"] or req in pair["b"]) and pair.get("ncp", 1):
                    _draw(heat, [pair.get("pos")], step.cps, _twins_differ_at(step, pair))
        lead, *others = moment.records.values()
        if others := [other for other in others if len(other.rows) == len(lead.rows)]:
            self._draw_ranks(heat, lead, others)

    def coverage(self) -> list[Coverage]:
        return []

    def _draw_ranks(self, heat: HeatMap, lead: Glm53Step, others: list[Glm53Step]) -> None:
        names = [n for n in filter(is_replicated, lead.cps) if all(_by_row(step, n) for step in (lead, *others))]
        split = [name for name in names if any(other.cps[name] != lead.cps[name] for other in others)]
        positions = {i: row.get("pos") for i, row in enumerate(lead.rows) if self.context.req in row["req"]}
        _draw(heat, positions.values(), names, ())
        for i, pos in positions.items() if split else ():
            _draw(heat, [pos], names, [n for n in split if any(other.cps[n][i] != lead.cps[n][i] for other in others)])


def _by_row(step: Glm53Step, name: str) -> bool:
    return isinstance(hashes := step.cps.get(name), list) and len(hashes) == len(step.rows)


def _twins_differ_at(step: Glm53Step, pair: Fields) -> set[str]:
    """The recorder lists only the first few, so the rest come from the hashes."""
    if not pair.get("first_diff"):
        return set()
    named = {pair["first_diff"], *(pair.get("diffs") or ())}
    rows = [
        i
        for i, row in enumerate(step.rows)
        if row["req"] in (pair["a"], pair["b"]) and row.get("pos") == pair.get("pos")
    ]
    if len(rows) != 2:
        return named
    values = (name for name in step.cps if _by_row(step, name) and not stem(name).endswith(".kvidx"))
    return named | {name for name in values if step.cps[name][rows[0]] != step.cps[name][rows[1]]}


def _draw(
    heat: HeatMap, positions: Collection[int | None], compared: Collection[str], differing: Collection[str]
) -> None:
    places = [[heat.place(name, layer_of(name)) for name in names] for names in (compared, differing)]
    apart = np.full(len(heat.checkpoints), np.nan)
    apart[places[0]], apart[places[1]] = 0, 1
    for pos in set(positions):
        if pos is not None:
            heat.add(pos, apart, 0)
