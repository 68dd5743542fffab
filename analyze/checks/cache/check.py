"""The recorder has done the comparing. This joins what its ranks say, and adds up what they looked at."""

from collections import Counter, defaultdict

from ....tap.events import Audit, Event
from ....tap.record import Step
from ...asides import Aside
from ...findings import INPUTS, Coverage
from ...phrases import count
from ...stream import Moment
from ..base import Check, Context
from .wording import explain

# All of these come before a step's forward pass. A slot explains a table, and either explains a changed row.
_ORDER = ("slot_shared", "bad_slot", "stale_block_table", "wrong_prefix")
_LIFT = "VLLM_TAP_AUDIT_MB=all lifts the budget"


class Cache(Check[Step]):
    ASIDES = ("audit",)

    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._totals: dict[int, Counter[str]] = defaultdict(Counter)
        self._waiting: dict[int, int] = {}
        self._pending: dict[object, tuple[Event, int, list[int]]] = {}
        self._places = {checkpoint.name: place for place, checkpoint in enumerate(context.order.checkpoints)}

    def see(self, moment: Moment[Step]) -> None:
        self.finish()
        for rank, step in moment.records.items():
            if step.audit:
                self._add(rank, step.audit)
                self._waiting[rank] = step.audit.audit.waiting

    def see_aside(self, aside: Aside) -> None:
        audit = aside.parse(Audit.from_json)
        self._add(aside.rank, audit)
        self._waiting[aside.rank] = max(
            self._waiting.get(aside.rank, 0) - audit.audit.audited - audit.audit.unaudited, 0
        )

    def finish(self) -> None:
        for event, seen, ranks in self._pending.values():
            place = self._places.get(event.checkpoints[0]) if event.checkpoints else None
            checkpoint = None if place is None else self.context.order.checkpoints[place]
            turn = _ORDER.index(event.kind) if event.kind in _ORDER else len(_ORDER) + (place or 0) / 10_000
            order = place - 0.5 if event.kind == "plan_mismatch" and place is not None else INPUTS - 0.3 + turn / 100
            self.report(explain(event, seen, ranks, checkpoint), order)
        self._pending.clear()

    def coverage(self) -> list[Coverage]:
        total = self._sum(self._totals)
        if not self._totals:
            return [Coverage("cache", False, reason="this tap has no cache ledger")]
        found = []
        if total["slots"]:
            detail = (
                f"{count(total['audited'], 'later read')} of {count(total['written'] + total['adopted'], 'cache row')}"
            )
            found.append(Coverage.of("cache", total["audited"], detail, f"no cache row was read again; {_LIFT}"))
            detail = f"the slots of {count(total['slots'], 'row')}, and their block tables, against the scheduler's"
            found.append(Coverage("slots", True, total["slots"], detail=detail))
        for name, key, noun, detail in (
            ("prefix", "hits", "row", "that prefix hits took over, against their writers' tokens"),
            ("state", "states", "recurrent state", "against what their requests left"),
            ("plan", "plans", "row", "of sparse attention, planned against valid"),
        ):
            if total[key]:
                found.append(Coverage(name, True, total[key], detail=f"{count(total[key], noun)} {detail}"))
        waiting = self._sum({rank: Counter(rows=rows) for rank, rows in self._waiting.items()})["rows"]
        for name, rows, reason in (
            ("cache rows", total["unaudited"], f"were let go unaudited; {_LIFT}"),
            ("cache rows", waiting, "were still live, and not read again, in the last step"),
            ("prefix rows", total["foreign"], "in prefix hits have an unknown writer"),
        ):
            if rows:
                found.append(Coverage(name, False, rows, reason=f"{count(rows, 'row')} {reason}"))
        return found

    def _add(self, rank: int, audit: Audit) -> None:
        totals = self._totals[rank]
        for name, number in vars(audit.audit).items():
            if number:
                totals[name] += number
        for event in audit.events:
            if self.context.req in event.req or self.context.req in (event.other_req or ""):
                key = event.kind, event.req, event.pos, *event.checkpoints[:1]
                self._pending.setdefault(key, (event, audit.step, []))[2].append(rank)

    def _sum(self, by_rank: dict[int, Counter[str]]) -> Counter[str]:
        """The ranks of one replica see the same rows."""
        replicas: dict[int, Counter[str]] = defaultdict(Counter)
        for rank, counts in by_rank.items():
            replicas[self.context.run.headers[rank].coords.dp] |= counts
        return sum(replicas.values(), Counter())
