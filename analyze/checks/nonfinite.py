"""The first checkpoint at which each request holds a NaN or an infinity."""

from typing import Any

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, ranks_named
from tapreport.tap.checks.step import nonfinite_events
from tapreport.tap.format.records import Step

from .base import Check, Context, Reported, deeper, finding_of
from .recorded import checked_requests, found_events, locate_event


class NonFiniteCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._order, self._headers = context.order, context.run.headers
        self._reported = Reported()

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        # For each request and rank, its earliest (checkpoint, row): later rows catch it through attention.
        firsts: dict[str, dict[int, tuple[int, int]]] = {}
        rows = 0
        for rank, step in group.records.items():
            if step.journal:
                rows = max(rows, int(np.count_nonzero(checked_requests(self.context, step))))
                continue
            if (
                step.fingerprints.complete
                and step.fingerprints.hashes.size
                and not np.count_nonzero(step.fingerprints.nonfinite)
            ):
                rows = max(rows, self.context.wanted_rows(step))
                continue
            wanted = self.context.wanted(step)[step.row_to_req]
            rows = max(rows, int((wanted & step.fingerprints.hashes.any(1)).sum()))
            for event in nonfinite_events(step, self._headers[rank].checkpoints):
                if not self.context.selects(event.req):
                    continue
                row = event.detail["row"]
                bad = self._order.spread(rank, step.fingerprints.nonfinite[row], 0) > 0
                if heat := self.context.heat:
                    heat.add(event.pos, np.where(bad, np.inf, np.nan), 0)
                spot = int(bad.argmax()), row
                spots = firsts.setdefault(event.req, {})
                spots[rank] = min(spots.get(rank, spot), spot)
        self.rows += rows
        for req, spots in firsts.items():
            if self._reported.is_new(req):
                checkpoint_index, row = min(spots.values())
                ranks = [rank for rank, spot in spots.items() if spot == (checkpoint_index, row)]
                self.report(self._explain(group, ranks, checkpoint_index, row), checkpoint_index)
        self._report_recorded(group)

    def _report_recorded(self, group: StepGroup[Step]) -> None:
        """Of the ranks and stages that had one, the earliest checkpoint counts."""
        events = [(rank, event) for rank, event in found_events(group, "nonfinite") if self.context.selects(event.req)]
        located = [
            (*locate_event(self.context, event, rank, group.records[rank]), rank, event) for rank, event in events
        ]
        for checkpoint_index, where, rank, event in sorted(located, key=lambda each: each[0]):
            if self._reported.is_new(event.req):
                values = event.detail.get("values")
                message = _message(event.req, values if isinstance(values, int) else 1, [rank], where)
                fields = {"rank": rank, "ranks": [rank], "evidence": {"values": values}, **where}
                finding = finding_of(event, _title(where), message, next=deeper(self._headers[rank]), **fields)
                self.report(finding, checkpoint_index)

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')} at up to {count(len(self._order.checkpoints), 'checkpoint')}"
        return [Coverage.of("nonfinite", self.rows, detail, "no row has fingerprints")]

    def _explain(self, group: StepGroup[Step], ranks: list[int], checkpoint_index: int, row: int) -> Finding:
        step = group.records[ranks[0]]
        token = step.rows[row]
        req, owner = step.req_of(token), step.token_to_req[token]
        seen = [
            self._order.spread(rank, other.fingerprints.hashes[row] != 0, False)
            for rank, other in group.records.items()
            if np.array_equal(other.rows, step.rows)
        ]
        where = self._order.locate(checkpoint_index, np.logical_or.reduce(seen))
        values = int(self._order.spread(ranks[0], step.fingerprints.nonfinite[row], 0)[checkpoint_index])
        message = _message(req, values, ranks, where)
        if step.counts[owner] > (step.row_to_req == owner).sum():
            message += " It may have begun in an earlier row of the prompt, which VLLM_TAP_ROWS=all would show."
        return Finding(
            "nonfinite",
            "fault",
            _title(where),
            message,
            step=step.step,
            rank=ranks[0],
            ranks=ranks,
            req=req,
            pos=int(step.positions[token]),
            evidence={"values": values},
            next=deeper(self.context.run.headers[ranks[0]]),
            **where,
        )


def _title(where: dict[str, Any]) -> str:
    return f"first non-finite value at {where['checkpoint']}"


def _message(req: str, values: int, ranks: list[int], where: dict[str, Any]) -> str:
    return (
        f"{req} has {count(values, 'NaN or infinite value')}{' or more' if values == 65535 else ''} "
        f"at {where['checkpoint']} on {ranks_named(ranks)}"
        + (f", and is finite through {where['last_good']}." if where["last_good"] else ".")
    )
