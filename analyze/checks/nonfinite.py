"""The first checkpoint at which each request holds a NaN or an infinity."""

import numpy as np

from ...tap.record import Step
from ..findings import Coverage, Finding
from ..phrases import count, ranks_named
from ..stream import Moment
from .base import NONFINITE_FIRST, Check, Context, Reported, deeper


class NonFinite(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._order = context.order
        self._reported = Reported()

    def see(self, moment: Moment[Step]) -> None:
        self._reported.update(moment)
        # For each request and rank, its earliest (checkpoint, row): later rows catch it through attention.
        firsts: dict[str, dict[int, tuple[int, int]]] = {}
        rows = 0
        for rank, step in moment.records.items():
            if step.prints.complete and step.prints.hashes.size and not np.count_nonzero(step.prints.nonfinite):
                rows = max(rows, self.context.wanted_rows(step))
                continue
            wanted = self.context.wanted(step)[step.row_owners]
            rows = max(rows, int((wanted & step.prints.hashes.any(1)).sum()))
            for row in np.flatnonzero(step.prints.nonfinite.any(1) & wanted).tolist():
                bad = self._order.spread(rank, step.prints.nonfinite[row], 0) > 0
                if heat := self.context.heat:
                    heat.add(step.positions[step.rows[row]], np.where(bad, np.inf, np.nan), 0)
                spot = int(bad.argmax()), row
                spots = firsts.setdefault(step.req_of(step.rows[row]), {})
                spots[rank] = min(spots.get(rank, spot), spot)
        self.rows += rows
        for req, spots in firsts.items():
            if self._reported.is_new(req):
                place, row = min(spots.values())
                ranks = [rank for rank, spot in spots.items() if spot == (place, row)]
                self.report(self._explain(moment, ranks, place, row), place + NONFINITE_FIRST)

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')} at up to {count(len(self._order.checkpoints), 'checkpoint')}"
        return [Coverage.of("nonfinite", self.rows, detail, "no row has fingerprints")]

    def _explain(self, moment: Moment[Step], ranks: list[int], place: int, row: int) -> Finding:
        step = moment.records[ranks[0]]
        token = step.rows[row]
        req, owner = step.req_of(token), step.owners[token]
        seen = [
            self._order.spread(rank, other.prints.hashes[row] != 0, False)
            for rank, other in moment.records.items()
            if np.array_equal(other.rows, step.rows)
        ]
        where = self._order.locate(place, np.logical_or.reduce(seen))
        values = int(self._order.spread(ranks[0], step.prints.nonfinite[row], 0)[place])
        message = (
            f"{req} has {count(values, 'NaN or infinite value')}{' or more' if values == 65535 else ''} "
            f"at {where['checkpoint']} on {ranks_named(ranks)}"
            + (f", and is finite through {where['last_good']}." if where["last_good"] else ".")
        )
        if step.counts[owner] > (step.row_owners == owner).sum():
            message += " It may have begun in an earlier row of the prompt, which VLLM_TAP_ROWS=all would show."
        return Finding(
            "nonfinite",
            "fault",
            f"first non-finite value at {where['checkpoint']}",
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
