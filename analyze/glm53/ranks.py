"""Compares a glm53 tap's ranks."""

from functools import lru_cache
from typing import Any

from tapreport.analyze.checks.base import Check
from tapreport.analyze.checks.vote import Disagreement, vote
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.tap.format.roles import layer_in_name

from .record import Glm53Step, is_replicated, stem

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


class Glm53RankCheck(Check[Glm53Step]):
    def on_step(self, group: StepGroup[Glm53Step]) -> None:
        steps = {rank: step for rank, step in group.records.items() if step.rows}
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
        for row, disagreement, values in _by_row(tables, len(lead.rows)):
            message = f"Its {listed(_ROW_FIELDS)} differ: {disagreement.sides(values)}."
            self._add(lead, row, disagreement, "rank_rows", "a row", message)

    def _compare_requests(self, steps: Steps, lead: Glm53Step) -> None:
        for field, kind, what in _BY_REQUEST:
            tables = {rank: getattr(step, field) for rank, step in steps.items()}
            for req in sorted({req for table in tables.values() for req in table}) if vote(tables) else ():
                values = {rank: table.get(req) for rank, table in tables.items()}
                if disagreement := vote(values):
                    row = {"req": req, "pos": lead.row_of(req).get("pos")}
                    self._add(
                        lead,
                        row,
                        disagreement,
                        kind,
                        f"the {what}",
                        f"For {req}: {disagreement.sides(values)}.",
                        after="rank_sampled",
                    )

    def _compare_named(self, steps: Steps, lead: Glm53Step, field: str, names: list[str]) -> None:
        """One finding for each row and set of odd ranks, at the first name that differs."""
        tables = {rank: getattr(step, field) for rank, step in steps.items()}
        if not vote({rank: list(map(table.get, names)) for rank, table in tables.items()}):
            return
        found: dict[object, tuple[int | None, Disagreement, dict[int, Any], list[str]]] = {}
        for name in names:
            present = {rank: table[name] for rank, table in tables.items() if table.get(name) is not None}
            for row, disagreement, values in _by_row(present, len(lead.rows)):
                found.setdefault((row, *disagreement.suspects), (row, disagreement, values, []))[3].append(name)
        for row, disagreement, values, differing in found.values():
            first, is_hash = differing[0], field == "cps"
            before = names.index(first)
            where: dict[str, Any] = {
                "checkpoint": first,
                "layer": layer_in_name(first),
                "evidence": {"checkpoints": differing},
            }
            where["last_good"] = names[before - 1] if is_hash and before else None
            message = (
                f"{disagreement.sides(None if is_hash else values).capitalize()}. They differ at {listed(differing)}."
            )
            kind, checkpoint_index = ("rank_checkpoint", lead.index_of(first)) if is_hash else ("rank_slots", None)
            self._add(lead, row, disagreement, kind, first, message, checkpoint_index, **where)

    def _add(
        self,
        lead: Glm53Step,
        row: Any,
        disagreement: Disagreement,
        kind: str,
        what: str,
        message: str,
        checkpoint_index: int | None = None,
        after: str | None = None,
        **where: Any,
    ) -> None:
        """`row` is an index, a row, or None for the whole step."""
        known = lead.rows[row] if isinstance(row, int) else row or {}
        if self.context.req in known.get("req", self.context.req):
            where |= {"step": lead.step, "req": known.get("req"), "pos": known.get("pos")}
            where |= {"rank": disagreement.odd_rank, "ranks": disagreement.suspects}
            self.report(Finding(kind, "fault", f"ranks disagree on {what}", message, **where), checkpoint_index, after)


def _by_row(tables: dict[int, Any], rows: int) -> list[tuple[int | None, Disagreement, dict[int, Any]]]:
    """The disagreements in lists that have an entry for each row, or in the whole if they do not."""
    if not (whole := vote(tables)):
        return []
    if not all(isinstance(table, list) and len(table) == rows for table in tables.values()):
        return [(None, whole, tables)]
    entries = ((row, {rank: table[row] for rank, table in tables.items()}) for row in range(rows))
    return [(row, disagreement, values) for row, values in entries if (disagreement := vote(values))]
