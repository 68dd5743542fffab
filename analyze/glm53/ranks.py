"""Compares a glm53 tap's ranks."""

from functools import lru_cache
from typing import Any

from ..checks.base import RANKS_NEXT, Check
from ..findings import INPUTS, SAMPLING, Coverage, Finding
from ..phrases import count, listed
from ..stream import Moment
from ..vote import Split, vote
from .record import Glm53Step, is_replicated, layer_of, stem

_PLACEMENT = (".mla.slot", ".idx.slot", ".idx.tail_slot", ".kda.state_idx", ".mla.planned", ".mla.valid")
_ROW_FIELDS = ("req", "pos", "tok", "seq_dev", "nc_dev")
_BY_REQUEST = (
    ("sampled0", "rank_sampled", "sampled token"),
    ("fed", "rank_fed", "fed token"),
    ("nc_after", "rank_rows", "count of computed tokens"),
)

Steps = dict[int, Glm53Step]


@lru_cache(1 << 14)
def _is_placement(name: str) -> bool:
    return stem(name).endswith(_PLACEMENT)


class Ranks(Check[Glm53Step]):
    def see(self, moment: Moment[Glm53Step]) -> None:
        steps = {rank: step for rank, step in moment.records.items() if step.rows}
        rows = max((step.wanted_rows(self.context.req) for step in steps.values()), default=0)
        if len(steps) < 2 or not rows:
            return
        self.rows += rows
        lead, *others = steps.values()
        if any(step.rows != lead.rows for step in others):
            self._compare_rows(steps, lead)
        self._compare_requests(steps, lead)
        if any(step.ints != lead.ints for step in others):
            self._compare_named(steps, lead, "ints", [name for name in lead.ints if _is_placement(name)])
        if any(step.cps is not lead.cps for step in others):
            self._compare_named(steps, lead, "cps", [name for name in lead.cps if is_replicated(name)])

    def coverage(self) -> list[Coverage]:
        ranks = len(self.context.streams)
        detail = f"fed tokens, rows, slots and replicated checkpoints of {count(self.rows, 'row')} on {ranks} ranks"
        return [Coverage.of("ranks", self.rows, detail, "one rank file" if ranks == 1 else "no row is on two ranks")]

    def _compare_rows(self, steps: Steps, lead: Glm53Step) -> None:
        tables = {rank: [[row.get(name) for name in _ROW_FIELDS] for row in step.rows] for rank, step in steps.items()}
        for row, split, values in _by_row(tables, len(lead.rows)):
            message = f"Its {listed(_ROW_FIELDS)} differ: {split.sides(values)}."
            self._add(lead, row, split, "rank_rows", "a row", message, INPUTS)

    def _compare_requests(self, steps: Steps, lead: Glm53Step) -> None:
        for field, kind, what in _BY_REQUEST:
            tables = {rank: getattr(step, field) for rank, step in steps.items()}
            for req in sorted({req for table in tables.values() for req in table}) if vote(tables) else ():
                values = {rank: table.get(req) for rank, table in tables.items()}
                if split := vote(values):
                    row = {"req": req, "pos": lead.row_of(req).get("pos")}
                    self._add(lead, row, split, kind, f"the {what}", f"For {req}: {split.sides(values)}.", SAMPLING + 1)

    def _compare_named(self, steps: Steps, lead: Glm53Step, field: str, names: list[str]) -> None:
        """One finding for each row and set of odd ranks, at the first name that differs."""
        tables = {rank: getattr(step, field) for rank, step in steps.items()}
        if not vote({rank: list(map(table.get, names)) for rank, table in tables.items()}):
            return
        found: dict[object, tuple[int | None, Split, dict[int, Any], list[str]]] = {}
        for name in names:
            present = {rank: table[name] for rank, table in tables.items() if table.get(name) is not None}
            for row, split, values in _by_row(present, len(lead.rows)):
                found.setdefault((row, *split.suspects), (row, split, values, []))[3].append(name)
        for row, split, values, differing in found.values():
            first, is_hash = differing[0], field == "cps"
            before = names.index(first)
            where = {"checkpoint": first, "layer": layer_of(first), "evidence": {"checkpoints": differing}}
            where["last_good"] = names[before - 1] if is_hash and before else None
            message = f"{split.sides(None if is_hash else values).capitalize()}. They differ at {listed(differing)}."
            kind, place = ("rank_checkpoint", lead.place_of(first) + RANKS_NEXT) if is_hash else ("rank_slots", INPUTS)
            self._add(lead, row, split, kind, first, message, place, **where)

    def _add(
        self, lead: Glm53Step, row: Any, split: Split, kind: str, what: str, message: str, place: float, **where: Any
    ) -> None:
        """`row` is an index, a row, or None for the whole step."""
        known = lead.rows[row] if isinstance(row, int) else row or {}
        if self.context.req in known.get("req", self.context.req):
            where |= {"step": lead.step, "req": known.get("req"), "pos": known.get("pos")}
            where |= {"rank": split.odd_rank, "ranks": split.suspects}
            self.report(Finding(kind, "fault", f"ranks disagree on {what}", message, **where), place)


def _by_row(tables: dict[int, Any], rows: int) -> list[tuple[int | None, Split, dict[int, Any]]]:
    """The disagreements in lists that have an entry for each row, or in the whole if they do not."""
    if not (whole := vote(tables)):
        return []
    if not all(isinstance(table, list) and len(table) == rows for table in tables.values()):
        return [(None, whole, tables)]
    entries = ((row, {rank: table[row] for rank, table in tables.items()}) for row in range(rows))
    return [(row, split, values) for row, values in entries if (split := vote(values))]
