"""Checkpoints that keep their bits from step to step. In a journal, the recorder has looked for them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding, Severity
from tapreport.analyze.result.phrases import count, listed
from tapreport.tap.checks.frozen import FrozenRows
from tapreport.tap.format import roles
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import REPLICATED, Step

from .base import Check, Context, Reported, deeper
from .recorded import checked_requests, found_events, locate_event


@dataclass(frozen=True)
class _Diagnosis:
    severity: Severity
    what: str
    advice: str | None = None


_DIAGNOSES = {
    "stale": _Diagnosis("fault", "frozen"),
    "zeros": _Diagnosis("note", "all zeros"),
    "unwritten": _Diagnosis(
        "fault", "all zeros in the cache", "the layer's writes do not reach its cache: try another attention backend"
    ),
}


class FrozenCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers = context.run.headers
        self._stages = {rank: FrozenRows(header, alone=False) for rank, header in self._headers.items()}
        self._reported = Reported()
        self._noted: set[str] = set()
        self._misjudged = 0  # requests whose scales an older recorder took for frozen, after which it looked no further

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        stages: dict[int, list[int]] = defaultdict(list)
        rows = 0
        for rank, step in group.records.items():
            self._stages[rank].forget(step.finished)
            if len(step.rows):
                stages[self._headers[rank].coords.pp].append(rank)
            elif step.journal:
                rows = max(
                    rows, int(np.count_nonzero(checked_requests(self.context, step) & (step.device_computed > 0)))
                )
        for ranks in stages.values():
            stage, lead = self._stages[ranks[0]], group.records[ranks[0]]
            shape = lead.fingerprints.hashes.shape
            steps = [step for rank in ranks if (step := group.records[rank]).fingerprints.hashes.shape == shape]
            for event in stage.advance(steps):
                self._say(event, ranks[0], lead)
            rows = max(rows, int(np.count_nonzero(self.context.wanted(lead)[stage.compared])))
        for rank, event in found_events(group, "frozen"):
            self._say(event, rank, group.records[rank])
        self.rows += rows

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')} against the same request's step before"
        found = [Coverage.of("frozen", self.rows, detail, "no request has fingerprints in two steps")]
        if self._misjudged:
            why = f"{count(self._misjudged, 'request')} in a journal, after the recorder took healthy scales for frozen"
            found.append(Coverage("frozen_rows", False, reason=why))
        return found

    def _say(self, event: Event, rank: int, step: Step) -> None:
        if not self.context.selects(event.req) or self._reported.has(event.req):
            return
        checkpoint_index, where = locate_event(self.context, event, rank, step)
        diagnosis = _DIAGNOSES.get(str(event.detail.get("cause")), _DIAGNOSES["stale"])
        if diagnosis is _DIAGNOSES["stale"] and self.context.order.checkpoints[checkpoint_index].role == roles.SCALE:
            self._misjudged += step.journal is not None
            return
        if diagnosis.severity == "fault":
            self._reported.is_new(event.req)
        elif (
            self.context.order.checkpoints[checkpoint_index].layout != REPLICATED or where["checkpoint"] in self._noted
        ):
            return
        else:
            self._noted.add(where["checkpoint"])
        tokens = event.detail.get("tokens", [])
        finding = Finding(
            "frozen",
            diagnosis.severity,
            f"{where['checkpoint']} is {diagnosis.what}",
            f"From position {event.pos} on, {event.req} has the same bits at {where['checkpoint']} as in the step "
            f"before, although its tokens differ ({listed(tokens)}).",
            step=event.since,
            rank=rank,
            req=event.req,
            pos=event.pos,
            evidence={"tokens": tokens, "seen_at_step": step.step},
            next=diagnosis.advice or deeper(self._headers[rank]),
            **where,
        )
        self.report(finding, checkpoint_index)
