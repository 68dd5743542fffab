"""Draws a glm53 tap's twins and ranks on the heat map. It judges nothing."""

from collections.abc import Collection, Iterable
from functools import lru_cache

import numpy as np

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.reader.foreign import Fields
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.finding import Coverage
from tapreport.tap.format.roles import layer_in_name
from tapreport.tap.format.types import Flags

from .record import Glm53Step, is_replicated, stem


class Glm53HeatMap(Check[Glm53Step]):
    def __init__(self, context: Context[Glm53Step]) -> None:
        super().__init__(context)
        self._places = lru_cache(64)(self._find_places)

    def on_step(self, group: StepGroup[Glm53Step]) -> None:
        if (heat := self.context.heat) is None:
            return
        req = self.context.req
        for step in group.records.values():
            for pair in step.pairs:
                if (req in pair["a"] or req in pair["b"]) and pair.get("ncp", 1):
                    self._draw(heat, [pair.get("pos")], step.cps, _twins_differ_at(step, pair))
        lead, *others = group.records.values()
        if others := [other for other in others if len(other.rows) == len(lead.rows)]:
            self._draw_ranks(heat, lead, others)

    def coverage(self) -> list[Coverage]:
        return []

    def _draw_ranks(self, heat: HeatMap, lead: Glm53Step, others: list[Glm53Step]) -> None:
        names = _by_row(lead, filter(is_replicated, lead.cps))
        for other in others:
            names = _by_row(other, names)
        split = [name for other in others for name in names if other.cps[name] != lead.cps[name]]
        positions = {i: row.get("pos") for i, row in enumerate(lead.rows) if self.context.req in row["req"]}
        self._draw(heat, positions.values(), names, ())
        for i, pos in positions.items() if split else ():
            differing = [name for name in split if any(other.cps[name][i] != lead.cps[name][i] for other in others)]
            self._draw(heat, [pos], names, differing)

    def _draw(
        self, heat: HeatMap, positions: Iterable[int | None], compared: Iterable[str], differing: Collection[str]
    ) -> None:
        seen, split = (self._places(heat, tuple(names)) for names in (compared, differing))
        flags: Flags = np.zeros(len(heat.checkpoints), bool)
        flags[seen] = True
        distance = np.where(flags, 0, np.nan)
        distance[split] = 1
        for pos in {pos for pos in positions if pos is not None}:
            if differing:
                heat.add(pos, distance, 0)
            else:
                heat.add_identical(pos, flags)

    @staticmethod
    def _find_places(heat: HeatMap, names: tuple[str, ...]) -> list[int]:
        return [heat.index_of(name, layer_in_name(name)) for name in names]


def _by_row(step: Glm53Step, names: Iterable[str]) -> list[str]:
    """Those that have a hash for each row."""
    table, rows = step.cps, len(step.rows)
    return [name for name in names if type(hashes := table.get(name)) is list and len(hashes) == rows]


def _twins_differ_at(step: Glm53Step, pair: Fields) -> list[str]:
    """The recorder lists only the first few, so the rest come from the hashes."""
    if not pair.get("first_diff"):
        return []
    named, twins = [pair["first_diff"], *(pair.get("diffs") or ())], (pair["a"], pair["b"])
    rows = [i for i, row in enumerate(step.rows) if row["req"] in twins and row.get("pos") == pair.get("pos")]
    if len(rows) != 2:
        return named
    (a, b), table = rows, step.cps
    return named + [n for n in _by_row(step, table) if table[n][a] != table[n][b] and not stem(n).endswith(".kvidx")]
