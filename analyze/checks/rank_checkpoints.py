"""Replicated checkpoints are the same on every tensor-parallel rank, up to rounding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import agree_through, count, percent, why_unproved
from tapreport.tap.format.records import REPLICATED, Step
from tapreport.tap.format.types import Flags, Hashes
from tapreport.tap.noise.distance import Distances
from tapreport.tap.noise.precision import Precision

from .base import Context, deeper
from .row_window import Judgement, RowWindow, WindowJudge, WindowRow, within_rounding
from .vote import vote

_SETTLE = "send the request again: rounding is seldom the same twice, and a fault is"


class _Place(NamedTuple):
    step: int
    hashes: dict[int, Hashes]  # by rank


class ReplicatedCheckpoints:
    """Some kernels add in an order that varies, so ranks may round differently, and that lingers in the cache."""

    def __init__(self, context: Context[Step], report: Callable[[Finding, int], None]) -> None:
        self._context, self._order, self._report = context, context.order, report
        headers = context.run.headers
        self._replicated = np.array([c.layout == REPLICATED for c in self._order.checkpoints], bool)
        self._columns = {rank: self._replicated[self._order.indices(rank)].nonzero()[0] for rank in headers}
        self._tables = {rank: self._order.indices(rank).tobytes() for rank in headers}
        self._header = next(iter(headers.values()))
        self._judge, self._precision = WindowJudge(self._order, context.heat), Precision.of(self._header)
        self._windows: dict[str, dict[int, RowWindow[_Place]]] = {}  # by request, then by the stage's first rank
        self._broken: set[str] = set()
        self.count = int(self._replicated.sum())

    def close(self, reqs: list[str] | None) -> None:
        """Those requests have ended, or with None all."""
        if reqs is None and self._context.is_live:
            self._judge_so_far()
            return
        for req in list(self._windows) if reqs is None else reqs:
            for window in self._windows.pop(req, {}).values():
                self._say(req, self._judge.judge(window, self._precision, is_last=True))
            self._broken.discard(req)

    def _judge_so_far(self) -> None:
        for req, windows in self._windows.items():
            for so_far in filter(None, (window.so_far() for window in windows.values())):
                if (judgement := self._judge.judge(so_far, self._precision, is_last=False)).divergence:
                    self._say(req, judgement)

    def compare(self, steps: dict[int, Step]) -> int:
        """For one stage's ranks. Returns how many rows it compared."""
        (rank, lead), context = next(iter(steps.items())), self._context
        if not context.heat and self._plainly_agree(steps, lead):
            return context.wanted_rows(lead)
        hashes = np.stack([self._order.spread(own, step.fingerprints.hashes, 0) for own, step in steps.items()])
        comparable = (hashes != 0).all(0) & self._replicated  # [rows, checkpoints]
        comparable &= context.wanted(lead)[lead.row_to_req, None]
        differs = ((hashes != hashes[0]).any(0) & comparable).any(1)
        if heat := context.heat:
            for row in np.flatnonzero(comparable.any(1) & ~differs).tolist():
                heat.add_identical(lead.positions[lead.rows[row]], comparable[row])
        rows = [
            row
            for row in np.flatnonzero(differs).tolist()
            if lead.req_of(token := lead.rows[row]) not in self._broken
            or (heat and heat.samples(lead.positions[token]))
        ]
        if not rows:
            return int(comparable.any(1).sum())
        distances, due = self._measure(steps, rows, comparable), {}
        for at, (row, jumps) in enumerate(zip(rows, self._judge.has_a_jump(distances, self._precision), strict=True)):
            req = lead.req_of(token := lead.rows[row])
            window = self._windows.setdefault(req, {}).setdefault(rank, RowWindow())
            facts = int(lead.positions[token]), int(lead.tokens[token]), lead.phase_of(token) == "decode", True
            place = _Place(lead.step, dict(zip(steps, hashes[:, row].copy(), strict=True)))
            window.rows.append(WindowRow(distances[at : at + 1], *facts, place))
            if (jumps and req not in self._broken) or window.is_full:
                due[req] = window
        for req, window in due.items():
            if (judgement := self._judge.judge(window, self._precision, is_last=False)).is_fault:
                del self._windows[req][rank]
                self._say(req, judgement)
        return int(comparable.any(1).sum())

    def _plainly_agree(self, steps: dict[int, Step], lead: Step) -> bool:
        """The usual case, told quickly: every row has every replicated checkpoint, the same on each rank."""
        tables = {self._tables[rank] for rank in steps}
        if len(tables) > 1 or not len(columns := self._columns[next(iter(steps))]) or not lead.fingerprints.complete:
            return False
        first, *others = (step.fingerprints.hashes.take(columns, 1).tobytes() for step in steps.values())
        return all(other == first for other in others)

    def _measure(self, steps: dict[int, Step], rows: list[int], comparable: Flags) -> Distances:
        """The widest of any rank from the first."""
        (rank, lead), *others = steps.items()
        result = Distances.unknown((len(rows), len(self._replicated)))
        for _, step in others if rows else ():
            if step.fingerprints.hashes.shape == lead.fingerprints.hashes.shape:
                own = self._judge.measure(rank, [(lead, r) for r in rows], [(step, r) for r in rows], [lead])
                result.widen((slice(None), self._order.indices(rank)), own)
        result.distance[~comparable[rows]] = np.nan
        return result

    def _say(self, req: str, judgement: Judgement[_Place]) -> None:
        place, checkpoint_index, distance = judgement.row.place, judgement.checkpoint_index, judgement.distance
        disagreement = vote({rank: int(hashes[checkpoint_index]) for rank, hashes in place.hashes.items()})
        if disagreement is None or req in self._broken:
            return
        where, differing = self._order.locate(checkpoint_index, ~np.isnan(distance)), self._order.differing(distance)
        size, doubts = percent(judgement.size), bool(judgement.divergence and not judgement.is_fault)
        if judgement.divergence is None:
            rows = count(judgement.rows, "row")
            message = f"For {req} the ranks differ in {rows}, and most by {size}: {disagreement.sides()}. "
            message, where["last_good"] = message + within_rounding(judgement), None
        else:
            noise = f" (rounding here is {percent(judgement.noise)})" if np.isfinite(judgement.size) else ""
            how = f"{agree_through(where['last_good'])}differ by {size} at {where['checkpoint']}{noise}"
            message = f"For {req} the ranks {how}: {disagreement.sides()}."
        if doubts:
            message += f" {why_unproved(self._header.moe, self._header.quantized)}"
        self._broken.update([req] * judgement.is_fault)
        evidence = {"distance": judgement.size, "noise": judgement.noise}
        finding = Finding(
            "unexplained" if doubts else "rank_checkpoint",
            "fault" if judgement.is_fault else "note",
            f"ranks disagree on {where['checkpoint']}",
            message,
            step=place.step,
            rank=disagreement.odd_rank,
            ranks=disagreement.suspects,
            req=req,
            pos=judgement.row.pos,
            evidence=evidence | {"differing": len(differing), "checkpoints": differing[:40]},
            next=deeper(self._header) or (_SETTLE if doubts else None),
            missing_evidence=doubts,
            **where,
        )
        self._report(finding, checkpoint_index)
