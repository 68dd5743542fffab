"""The recorder has done the comparing. This merges its ranks' events, and adds up their counts."""

from collections import Counter, defaultdict

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count
from tapreport.tap.format.audit import AuditRecord, Event
from tapreport.tap.format.records import Step

from .wording import explain

_LIFT = "VLLM_TAP_AUDIT_MB=all removes the limit"


class CacheCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._totals: dict[int, Counter[str]] = defaultdict(Counter)
        self._waiting: dict[int, int] = {}
        self._pending: dict[object, tuple[Event, int, list[int]]] = {}
        self._indices = {checkpoint.name: at for at, checkpoint in enumerate(context.order.checkpoints)}

    def on_step(self, group: StepGroup[Step]) -> None:
        self.finish()
        for rank, step in group.records.items():
            if step.audit:
                self._add(rank, step.audit)
                self._waiting[rank] = step.audit.counts.waiting

    def on_audit(self, rank: int, record: AuditRecord) -> None:
        self._add(rank, record)
        self._waiting[rank] = max(self._waiting.get(rank, 0) - record.counts.audited - record.counts.unaudited, 0)

    def finish(self) -> None:
        for event, seen, ranks in self._pending.values():
            checkpoint_index = self._indices.get(event.checkpoints[0]) if event.checkpoints else None
            checkpoint = None if checkpoint_index is None else self.context.order.checkpoints[checkpoint_index]
            self.report(explain(event, seen, ranks, checkpoint), checkpoint_index)
        self._pending.clear()

    def coverage(self) -> list[Coverage]:
        total = self._sum(self._totals)
        if not self._totals:
            return [Coverage("cache", False, reason="this tap has no cache ledger")]
        found = []
        if total["slots"]:
            tracked = count(total["written"] + total["adopted"], "KV cache row")
            detail = f"{tracked}, re-checked {count(total['audited'], 'time')}"
            found.append(Coverage.of("cache", total["audited"], detail, f"no KV cache row was re-checked; {_LIFT}"))
            detail = f"the slots of {count(total['slots'], 'row')}, and their block tables, against the scheduler's"
            found.append(Coverage("slots", True, total["slots"], detail=detail))
        for name, key, noun, detail in (
            ("prefix", "hits", "row", "reused by prefix hits, against the tokens that they were computed for"),
            ("state", "states", "recurrent state", "against what the step before wrote"),
            ("plan", "plans", "row", "of sparse attention, planned against valid"),
        ):
            if total[key]:
                found.append(Coverage(name, True, total[key], detail=f"{count(total[key], noun)} {detail}"))
        waiting = self._sum({rank: Counter(rows=rows) for rank, rows in self._waiting.items()})["rows"]
        for name, rows, reason in (
            ("cache rows", total["unaudited"], f"were freed before they were re-checked; {_LIFT}"),
            ("cache rows", waiting, "were still live in the last step, which did not re-check them"),
            ("prefix rows", total["foreign"], "in prefix hits have an unknown writer"),
        ):
            if rows:
                found.append(Coverage(name, False, rows, reason=f"{count(rows, 'row')} {reason}"))
        return found

    def _add(self, rank: int, audit: AuditRecord) -> None:
        totals = self._totals[rank]
        for name, number in vars(audit.counts).items():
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
