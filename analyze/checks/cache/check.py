"""The recorder has done the comparing. This merges its ranks' events, and adds up their counts."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count
from tapreport.tap.format.audit import AuditRecord, Event
from tapreport.tap.format.records import Step

from .sweep import SweepTime
from .wording import explain, old_weights_caveat

_LIFT = "VLLM_TAP_AUDIT_MB=all removes the limit"


@dataclass
class _Damage:
    """One event, with the ranks that saw it and the requests that it has reached so far."""

    event: Event
    seen: int
    ranks: dict[int, None] = field(default_factory=dict)
    victims: dict[str, None] = field(default_factory=dict)

    @property
    def exposed(self) -> list[object]:
        """Requests that held the block too, and ended before it was re-checked."""
        ended = self.event.detail.get("ended_readers")
        return ended if isinstance(ended, list) else []


class CacheCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._totals: dict[int, Counter[str]] = defaultdict(Counter)
        self._waiting: dict[int, int] = {}
        self._pending: dict[object, _Damage] = {}
        self._lasting: dict[object, _Damage] = {}  # in blocks that later requests may still read
        self._last_wanted = 0  # the last step of a request that `--req` selects
        self._on_old_weights = 0
        self._sweep = SweepTime()
        self._indices = {checkpoint.name: at for at, checkpoint in enumerate(context.order.checkpoints)}

    def on_step(self, group: StepGroup[Step]) -> None:
        self._report(self._pending)
        if self.context.wanted(group.first_rank).any():
            self._last_wanted = max(self._last_wanted, group.step)
        self._sweep.add(group.first_rank)
        for rank, step in group.records.items():
            if step.audit:
                self._add(rank, step.audit)
                self._waiting[rank] = step.audit.counts.waiting

    def on_audit(self, rank: int, record: AuditRecord) -> None:
        self._add(rank, record)
        self._waiting[rank] = max(self._waiting.get(rank, 0) - record.counts.audited - record.counts.unaudited, 0)

    def finish(self) -> None:
        self._report(self._pending)
        self._report(self._lasting)

    def caveat(self) -> str | None:
        return old_weights_caveat(self._on_old_weights)

    def _report(self, found: dict[object, _Damage]) -> None:
        for damage in found.values():
            event, asked = damage.event, [req for req in damage.victims if self.context.selects(req)]
            reaches_all = not event.req and event.since <= self._last_wanted
            was_exposed = any(self.context.selects(str(req)) for req in damage.exposed)
            if not (asked or reaches_all or was_exposed or (event.other_req and self.context.selects(event.other_req))):
                continue
            checkpoint_index = self._indices.get(event.checkpoints[0]) if event.checkpoints else None
            checkpoint = None if checkpoint_index is None else self.context.order.checkpoints[checkpoint_index]
            if asked and event.kind == "kv_changed":
                event = replace(event, req=asked[0])
            self._on_old_weights += bool(asked) and event.kind == "old_weights_prefix"
            finding = explain(event, damage.seen, list(damage.ranks), checkpoint, list(damage.victims))
            self.report(finding, checkpoint_index)
        found.clear()

    def coverage(self) -> list[Coverage]:
        total = self._sum(self._totals)
        if not self._totals:
            return [Coverage("cache", False, reason="this tap has no cache ledger")]
        found, whose = [], ", for all requests" if self.context.chooses else ""
        if total["slots"]:
            tracked = count(total["written"] + total["adopted"], "KV cache row")
            detail = f"{tracked}, re-checked {count(total['audited'], 'time')}{whose}{self._sweep.words()}"
            found.append(Coverage.of("cache", total["audited"], detail, f"no KV cache row was re-checked; {_LIFT}"))
            detail = (
                f"the slots of {count(total['slots'], 'row')}, and their block tables, against the scheduler's{whose}"
            )
            found.append(Coverage("slots", True, total["slots"], detail=detail))
        for name, key, noun, detail in (
            ("prefix", "hits", "row", "reused by prefix hits, against the tokens that they were computed for"),
            ("state", "states", "recurrent state", "against what the step before wrote"),
            ("plan", "plans", "row", "of sparse attention, planned against valid"),
            ("null block", "null_rows", "row", "read for NaN and infinity"),
        ):
            if total[key]:
                found.append(Coverage(name, True, total[key], detail=f"{count(total[key], noun)} {detail}{whose}"))
        waiting = self._sum({rank: Counter(rows=rows) for rank, rows in self._waiting.items()})["rows"]
        has_connector = any(header.engine.get("kv_connector") for header in self.context.run.headers.values())
        unless = ", unless the KV connector may load into them at once" if has_connector else ""
        for name, rows, reason in (
            ("cache rows", total["unaudited"], f"were freed before they were re-checked; {_LIFT}{unless}"),
            ("cache rows", waiting, "were still live in the last step, which did not re-check them"),
            ("prefix rows", total["foreign"], "in prefix hits have an unknown writer"),
        ):
            if rows:
                found.append(Coverage(name, False, rows, reason=f"{count(rows, 'row')} {reason}"))
        if unread := total["unread_state_elements"]:
            share = math.floor(1000 * unread / max(total["state_elements"], unread)) / 10 or "under 0.1"
            reason = f"{share}% of the recurrent states' elements were in states of which only a sample was re-checked"
            found.append(Coverage("state elements", False, unread, reason=f"{reason}; {_LIFT}"))
        return found

    def _add(self, rank: int, audit: AuditRecord) -> None:
        totals = self._totals[rank]
        for name, number in vars(audit.counts).items():
            if number:
                totals[name] += number
        for event in audit.events:
            key = event.kind, event.pos, *event.checkpoints[:1]
            if event.kind == "kv_changed" or not event.req:
                replica = self.context.run.headers[rank].coords.dp
                damage = self._lasting.setdefault((*key, replica, event.slot, event.since), _Damage(event, audit.step))
            else:
                damage = self._pending.setdefault((*key, event.req), _Damage(event, audit.step))
            damage.ranks[rank] = None
            damage.victims.update(dict.fromkeys(event.victims))

    def _sum(self, by_rank: dict[int, Counter[str]]) -> Counter[str]:
        """The ranks of one replica see the same rows."""
        replicas: dict[int, Counter[str]] = defaultdict(Counter)
        for rank, counts in by_rank.items():
            replicas[self.context.run.headers[rank].coords.dp] |= counts
        return sum(replicas.values(), Counter())
