"""Tensor-parallel ranks run one batch, so they agree on its inputs, sampled tokens and replicated checkpoints."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import agree_through, count, percent
from tapreport.tap.format.records import REPLICATED, Step
from tapreport.tap.format.types import Flags, Floats
from tapreport.tap.noise.bounds import Noise
from tapreport.tap.noise.distance import distances

from .base import Check, Context, Reported, deeper
from .vote import Disagreement, vote


def _counters(step: Step, request: int) -> dict[str, int]:
    return {"computed": int(step.device_computed[request]), "seq_len": int(step.seq_lens[request])}


def _sampled(step: Step, request: int) -> Any:
    return step.samples and step.samples.sampled[step.token_to_req[step.samples.row] == request].tolist()


# kind, what it is, and its value for each of the step's tokens.
_BY_TOKEN: list[tuple[str, str, Callable[[Step], Any]]] = [
    ("rank_rows", "position", lambda step: step.positions),
    ("rank_fed", "fed token", lambda step: step.tokens),
    ("rank_slots", "cache slots", lambda step: step.slots.T),
]
# kind, what it is, and its value for one request.
_BY_REQUEST: list[tuple[str, str, Callable[[Step, int], Any]]] = [
    ("rank_rows", "counters", _counters),
    ("rank_sampled", "sampled tokens", _sampled),
]


class RankCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers = context.run.headers
        self._order = context.order
        self._replicated = np.array([c.layout == REPLICATED for c in self._order.checkpoints], bool)
        self._columns = {rank: self._replicated[self._order.indices(rank)].nonzero()[0] for rank in self._headers}
        self._tables = {rank: self._order.indices(rank).tobytes() for rank in self._headers}
        self._reported = Reported()
        self._fingerprinted = 0

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        stages: dict[int, dict[int, Step]] = defaultdict(dict)
        for rank, step in group.records.items():
            stages[self._headers[rank].coords.pp][rank] = step
        counted = [self._compare(steps) for steps in stages.values() if len(steps) > 1]
        self.rows += max((rows for rows, _ in counted), default=0)
        self._fingerprinted += max((fingerprinted for _, fingerprinted in counted), default=0)

    def coverage(self) -> list[Coverage]:
        detail = (
            f"fed and sampled tokens, positions and slots of {count(self.rows, 'row')} "
            f"on {count(len(self._headers), 'rank')}; "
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
        if disagreement := vote(batches):
            message = f"The requests and their token counts differ: {disagreement.sides(batches)}."
            self.report(_finding("rank_rows", "batch", disagreement, message, step=lead.step))
            return len(lead.tokens), 0
        self._compare_inputs(steps, lead)
        if any(not np.array_equal(step.rows, lead.rows) for step in others):
            return self.context.wanted_tokens(lead), 0  # the ranks have different VLLM_TAP_ROWS or VLLM_TAP_REQ
        return self.context.wanted_tokens(lead), self._compare_checkpoints(steps, lead)

    def _compare_inputs(self, steps: dict[int, Step], lead: Step) -> None:
        for kind, what, read in _BY_TOKEN:
            lists = {rank: read(step).tolist() for rank, step in steps.items()}
            for token in range(len(lead.tokens)) if vote(lists) else ():
                self._put_to_vote(kind, what, lead, token, {rank: each[token] for rank, each in lists.items()})
        if vote({rank: _summary(step) for rank, step in steps.items()}):
            for kind, what, value in _BY_REQUEST:
                for request, token in enumerate((lead.query_start_loc + lead.counts - 1).tolist()):
                    values = {rank: value(step, request) for rank, step in steps.items()}
                    self._put_to_vote(kind, what, lead, token, {r: v for r, v in values.items() if v is not None})

    def _put_to_vote(self, kind: str, what: str, lead: Step, token: int, values: dict[int, Any]) -> None:
        req, disagreement = lead.req_of(token), vote(values)
        if disagreement and self.context.req in req and self._reported.is_new(req, (kind, *disagreement.suspects)):
            message = f"For {req}: {disagreement.sides(values)}."
            pos = int(lead.positions[token])
            self.report(_finding(kind, what, disagreement, message, step=lead.step, req=req, pos=pos))

    def _compare_checkpoints(self, steps: dict[int, Step], lead: Step) -> int:
        if not self.context.heat and self._plainly_agree(steps, lead):
            return self.context.wanted_rows(lead)
        hashes = np.stack([self._order.spread(rank, step.fingerprints.hashes, 0) for rank, step in steps.items()])
        comparable = (hashes != 0).all(0) & self._replicated  # [rows, checkpoints]
        comparable &= self.context.wanted(lead)[lead.row_to_req, None]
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
        if len(tables) > 1 or not len(columns := self._columns[next(iter(steps))]) or not lead.fingerprints.complete:
            return False
        first, *others = (step.fingerprints.hashes.take(columns, 1).tobytes() for step in steps.values())
        return all(other == first for other in others)

    def _draw(self, heat: HeatMap, steps: dict[int, Step], comparable: Flags, differs: Flags) -> None:
        rank, lead = next(iter(steps.items()))
        for row in np.flatnonzero(comparable.any(1)).tolist():
            pos = lead.positions[lead.rows[row]]
            if differs[row]:
                fresh = not self._reported.has(lead.req_of(lead.rows[row]), "note")
                distance = np.where(comparable[row], self._widest(steps, row), np.nan)
                self.context.draw(pos, distance, Noise.of(self._headers[rank]), fresh)
            else:
                heat.add_identical(pos, comparable[row])

    def _widest(self, steps: dict[int, Step], row: int) -> Floats:
        (first, lead), *others = steps.items()
        alike = [s for rank, s in others if s.fingerprints.hashes.shape == lead.fingerprints.hashes.shape]
        distance = [
            self._order.spread(first, distances(lead.fingerprints, row, s.fingerprints, row), np.nan) for s in alike
        ]
        return np.asarray(np.fmax.reduce(distance or [np.full(len(self._replicated), np.nan)]))

    def _judge_row(self, steps: dict[int, Step], lead: Step, row: int, distance: Floats, hashes: Any) -> None:
        header, req = self._headers[next(iter(steps))], lead.req_of(lead.rows[row])
        # Some kernels add in an order that varies, so ranks may round differently, and that lingers in the cache.
        noise, first_time = Noise.of(header), not self._reported.has(req, "note")
        first_divergent = noise.first_divergent(distance, lockstep=first_time)
        checkpoint_index = int((distance > 0).argmax()) if first_divergent is None else first_divergent
        disagreement = vote(dict(zip(steps, hashes[:, row, checkpoint_index].tolist(), strict=True)))
        if disagreement is None or not self._reported.is_new(req, "note" if first_divergent is None else "fault"):
            return
        where, differing = self._order.locate(checkpoint_index, ~np.isnan(distance)), self._order.differing(distance)
        through = agree_through(where["last_good"])
        message = (
            f"For {req} the ranks {through}differ by {percent(distance[checkpoint_index])} at {where['checkpoint']}"
            f"{', which is within rounding' if first_divergent is None else ''}: {disagreement.sides()}."
        )
        finding = _finding(
            "rank_checkpoint",
            where["checkpoint"],
            disagreement,
            message,
            severity="note" if first_divergent is None else "fault",
            step=lead.step,
            req=req,
            pos=int(lead.positions[lead.rows[row]]),
            evidence={
                "distance": float(distance[checkpoint_index]),
                "differing": len(differing),
                "checkpoints": differing[:40],
            },
            next=deeper(header),
            **where,
        )
        self.report(finding, checkpoint_index)


def _summary(step: Step) -> Any:
    sampled = step.samples and (step.samples.row.tolist(), step.samples.sampled.tolist())
    return step.device_computed.tolist(), step.seq_lens.tolist(), sampled


def _finding(
    kind: str, what: str, disagreement: Disagreement, message: str, severity: Any = "fault", **fields: Any
) -> Finding:
    title = f"ranks disagree on {what if kind == 'rank_checkpoint' else f'the {what}'}"
    return Finding(kind, severity, title, message, rank=disagreement.odd_rank, ranks=disagreement.suspects, **fields)
