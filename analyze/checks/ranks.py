"""Tensor-parallel ranks run one batch, so they agree on its inputs, its picks and its replicated checkpoints."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ...tap.noise import Noise
from ...tap.prints import Floats, distances
from ...tap.record import REPLICATED, Flags, Step
from ..charts import HeatMap
from ..findings import INPUTS, SAMPLING, Coverage, Finding
from ..phrases import agree_through, count, percent
from ..stream import Moment
from ..vote import Split, vote
from .base import RANKS_NEXT, Check, Context, Reported, deeper


def _counters(step: Step, request: int) -> dict[str, int]:
    return {"computed": int(step.device_computed[request]), "seq_len": int(step.seq_lens[request])}


def _picks(step: Step, request: int) -> Any:
    return step.samples and step.samples.sampled[step.owners[step.samples.row] == request].tolist()


# kind, what it is, and its value for each of the step's tokens.
_BY_TOKEN: list[tuple[str, str, Callable[[Step], Any]]] = [
    ("rank_rows", "position", lambda step: step.positions),
    ("rank_fed", "fed token", lambda step: step.tokens),
    ("rank_slots", "cache slots", lambda step: step.slots.T),
]
# kind, what it is, its place in the step, and its value for one request.
_BY_REQUEST: list[tuple[str, str, int, Callable[[Step, int], Any]]] = [
    ("rank_rows", "counters", INPUTS, _counters),
    ("rank_sampled", "sampled tokens", SAMPLING + 1, _picks),
]


class Ranks(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers = context.run.headers
        self._order = context.order
        self._replicated = np.array([c.layout == REPLICATED for c in self._order.checkpoints], bool)
        self._columns = {rank: self._replicated[self._order.places(rank)].nonzero()[0] for rank in self._headers}
        self._tables = {rank: self._order.places(rank).tobytes() for rank in self._headers}
        self._reported = Reported()
        self._fingerprinted = 0

    def see(self, moment: Moment[Step]) -> None:
        self._reported.update(moment)
        stages: dict[int, dict[int, Step]] = defaultdict(dict)
        for rank, step in moment.records.items():
            stages[self._headers[rank].coords.pp][rank] = step
        counted = [self._compare(steps) for steps in stages.values() if len(steps) > 1]
        self.rows += max((rows for rows, _ in counted), default=0)
        self._fingerprinted += max((fingerprinted for _, fingerprinted in counted), default=0)

    def coverage(self) -> list[Coverage]:
        detail = (
            f"tokens, positions, slots and picks of {count(self.rows, 'row')} on {count(len(self._headers), 'rank')}; "
            f"{count(int(self._replicated.sum()), 'replicated checkpoint')} of {count(self._fingerprinted, 'row')}"
        )
        otherwise = "one rank file" if len(self._headers) == 1 else "no row is on two tensor-parallel ranks"
        return [Coverage.of("ranks", self.rows, detail, otherwise)]

    def _compare(self, steps: dict[int, Step]) -> tuple[int, int]:
        """Returns how many rows it compared, and how many of them by fingerprint."""
        lead, *others = steps.values()
        if all(map(lead.shares_batch, others)):
            return self.context.wanted_tokens(lead), self._compare_checkpoints(steps, lead)
        if not any(self.context.wanted(step).any() for step in steps.values()):
            return 0, 0
        batches = {rank: list(zip(step.reqs, step.counts.tolist(), strict=True)) for rank, step in steps.items()}
        if split := vote(batches):
            message = f"The requests and their token counts differ: {split.sides(batches)}."
            self.report(_finding("rank_rows", "batch", split, message, step=lead.step), INPUTS)
            return len(lead.tokens), 0
        self._compare_inputs(steps, lead)
        if any(not np.array_equal(step.rows, lead.rows) for step in others):
            return self.context.wanted_tokens(lead), 0  # the ranks have different VLLM_TAP_ROWS or VLLM_TAP_REQ
        return self.context.wanted_tokens(lead), self._compare_checkpoints(steps, lead)

    def _compare_inputs(self, steps: dict[int, Step], lead: Step) -> None:
        for kind, what, read in _BY_TOKEN:
            lists = {rank: read(step).tolist() for rank, step in steps.items()}
            for token in range(len(lead.tokens)) if vote(lists) else ():
                self._put_to_vote(kind, what, INPUTS, lead, token, {rank: each[token] for rank, each in lists.items()})
        if vote({rank: _summary(step) for rank, step in steps.items()}):
            for kind, what, place, value in _BY_REQUEST:
                for request, token in enumerate((lead.starts + lead.counts - 1).tolist()):
                    values = {rank: value(step, request) for rank, step in steps.items()}
                    self._put_to_vote(
                        kind, what, place, lead, token, {r: v for r, v in values.items() if v is not None}
                    )

    def _put_to_vote(self, kind: str, what: str, place: int, lead: Step, token: int, values: dict[int, Any]) -> None:
        req, split = lead.req_of(token), vote(values)
        if split and self.context.req in req and self._reported.is_new(req, (kind, *split.suspects)):
            message = f"For {req}: {split.sides(values)}."
            pos = int(lead.positions[token])
            self.report(_finding(kind, what, split, message, step=lead.step, req=req, pos=pos), place)

    def _compare_checkpoints(self, steps: dict[int, Step], lead: Step) -> int:
        if not self.context.heat and self._plainly_agree(steps, lead):
            return self.context.wanted_rows(lead)
        hashes = np.stack([self._order.spread(rank, step.prints.hashes, 0) for rank, step in steps.items()])
        comparable = (hashes != 0).all(0) & self._replicated  # [rows, checkpoints]
        comparable &= self.context.wanted(lead)[lead.row_owners, None]
        differs = (hashes != hashes[0]).any(0) & comparable
        if self.context.heat:
            self._draw(self.context.heat, steps, comparable, differs.any(1))
        # The earliest checkpoint first, as a request's later rows inherit a difference through attention.
        for row in sorted(np.flatnonzero(differs.any(1)).tolist(), key=lambda row: differs[row].argmax()):
            if not self._reported.has(lead.req_of(lead.rows[row]), "fault"):
                self._judge_row(steps, lead, row, np.where(comparable[row], self._widest(steps, row), np.nan), hashes)
        return int(comparable.any(1).sum())

    def _plainly_agree(self, steps: dict[int, Step], lead: Step) -> bool:
        """The usual case, told quickly: every row has every replicated checkpoint, the same on each rank."""
        tables = {self._tables[rank] for rank in steps}
        if len(tables) > 1 or not len(columns := self._columns[next(iter(steps))]) or not lead.prints.complete:
            return False
        first, *others = (step.prints.hashes.take(columns, 1).tobytes() for step in steps.values())
        return all(other == first for other in others)

    def _draw(self, heat: HeatMap, steps: dict[int, Step], comparable: Flags, differs: Flags) -> None:
        rank, lead = next(iter(steps.items()))
        for row in np.flatnonzero(comparable.any(1)).tolist():
            pos = lead.positions[lead.rows[row]]
            if differs[row]:
                fresh = not self._reported.has(lead.req_of(lead.rows[row]), "note")
                apart = np.where(comparable[row], self._widest(steps, row), np.nan)
                self.context.draw(pos, apart, Noise.of(self._headers[rank]), fresh)
            else:
                heat.add_identical(pos, comparable[row])

    def _widest(self, steps: dict[int, Step], row: int) -> Floats:
        (first, lead), *others = steps.items()
        alike = [s for rank, s in others if s.prints.hashes.shape == lead.prints.hashes.shape]
        apart = [self._order.spread(first, distances(lead.prints, row, s.prints, row), np.nan) for s in alike]
        return np.asarray(np.fmax.reduce(apart or [np.full(len(self._replicated), np.nan)]))

    def _judge_row(self, steps: dict[int, Step], lead: Step, row: int, apart: Floats, hashes: Any) -> None:
        header, req = self._headers[next(iter(steps))], lead.req_of(lead.rows[row])
        # Some kernels add in an order that varies, so ranks may round differently, and that lingers in the cache.
        noise, first_time = Noise.of(header), not self._reported.has(req, "note")
        culprit = noise.culprit(apart, lockstep=first_time)
        place = int((apart > 0).argmax()) if culprit is None else culprit
        split = vote(dict(zip(steps, hashes[:, row, place].tolist(), strict=True)))
        if split is None or not self._reported.is_new(req, "note" if culprit is None else "fault"):
            return
        where, differing = self._order.locate(place, ~np.isnan(apart)), self._order.differing(apart)
        through = agree_through(where["last_good"])
        message = (
            f"For {req} the ranks {through}differ by {percent(apart[place])} at {where['checkpoint']}"
            f"{', which is within rounding' if culprit is None else ''}: {split.sides()}."
        )
        finding = _finding(
            "rank_checkpoint",
            where["checkpoint"],
            split,
            message,
            severity="note" if culprit is None else "fault",
            step=lead.step,
            req=req,
            pos=int(lead.positions[lead.rows[row]]),
            evidence={"distance": float(apart[place]), "differing": len(differing), "checkpoints": differing[:40]},
            next=deeper(header),
            **where,
        )
        self.report(finding, place + RANKS_NEXT)


def _summary(step: Step) -> Any:
    picks = step.samples and (step.samples.row.tolist(), step.samples.sampled.tolist())
    return step.device_computed.tolist(), step.seq_lens.tolist(), picks


def _finding(kind: str, what: str, split: Split, message: str, severity: Any = "fault", **fields: Any) -> Finding:
    title = f"ranks disagree on {what if kind == 'rank_checkpoint' else f'the {what}'}"
    return Finding(kind, severity, title, message, rank=split.odd_rank, ranks=split.suspects, **fields)
