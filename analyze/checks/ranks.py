"""Tensor-parallel ranks run one batch, so they agree on its inputs, sampled tokens and replicated checkpoints."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.tap.format.digests import RankDigest
from tapreport.tap.format.records import Step

from .base import Check, Context, Reported
from .rank_checkpoints import ReplicatedCheckpoints
from .rank_digests import DigestComparison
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
        self._checkpoints = ReplicatedCheckpoints(context, self.report)
        self._digests = DigestComparison(context, self.report, self._report_inputs)
        self._reported = Reported()
        self._fingerprinted = 0

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        self._checkpoints.close(group.first_rank.finished)
        self._digests.close(group.first_rank.finished)
        if len(group.records) + len(group.digests) == 1:
            return
        stages: dict[int, dict[int, Step]] = defaultdict(dict)
        for rank, step in group.records.items():
            stages[self._headers[rank].coords.pp][rank] = step
        counted = [self._compare(steps) for steps in stages.values() if len(steps) > 1]
        self.rows += max((rows for rows, _ in counted), default=0)
        self._fingerprinted += max((fingerprinted for _, fingerprinted in counted), default=0)
        for stage, steps in stages.items():
            digests = {rank: own for rank, own in group.digests.items() if self._headers[rank].coords.pp == stage}
            if digests or (len(steps) > 1 and any(step.journal for step in steps.values())):
                digests |= {rank: self._digest(rank, step) for rank, step in steps.items()}
                self._digests.compare(*next(iter(steps.items())), dict(sorted(digests.items())))

    def finish(self) -> None:
        self._checkpoints.close(None)
        if not self.context.is_live:  # a few rows say too little, and more will come
            self._digests.close(None)

    def coverage(self) -> list[Coverage]:
        detail = (
            f"fed and sampled tokens, positions and slots of {count(self.rows, 'row')} "
            f"on {count(len(self._headers), 'rank')}; "
            f"{count(self._checkpoints.count, 'replicated checkpoint')} of {count(self._fingerprinted, 'row')}"
        )
        otherwise = "one rank file" if len(self._headers) == 1 else "no row is on two tensor-parallel ranks"
        if by_digest := self._digests.rows:
            differing = f", whose bits differ in {count(self._digests.differing_steps, 'step')}"
            digests = f"digests of {count(by_digest, 'row')} on {count(len(self._headers), 'rank')}"
            detail = f"{detail}; " * bool(self.rows) + digests + differing * bool(self._digests.differing_steps)
        return [Coverage.of("ranks", self.rows + by_digest, detail, otherwise)]

    def _digest(self, rank: int, step: Step) -> RankDigest:
        return step.journal.digest if step.journal else RankDigest.of(step, *self._headers[rank].digest_columns)

    def _report_inputs(self, kind: str, what: str, disagreement: Disagreement, lead: Step, place: int | None) -> None:
        reqs = [req for req in (lead.reqs if place is None else [lead.reqs[place]]) if self.context.selects(req)]
        if [req for req in reqs if self._reported.is_new(req, (kind, *disagreement.suspects))]:
            req, pos = (None, None) if place is None else (reqs[0], int(lead.positions[lead.query_start_loc[place]]))
            message = f"For {req or 'a request of this step'}, their digests differ: {disagreement.sides()}."
            self.report(_finding(kind, what, disagreement, message, step=lead.step, req=req, pos=pos))

    def _compare(self, steps: dict[int, Step]) -> tuple[int, int]:
        """Returns how many rows it compared, and how many of them by fingerprint."""
        lead, *others = steps.values()
        if all(map(lead.shares_batch, others)):
            return self.context.wanted_tokens(lead), self._checkpoints.compare(steps)
        if not any(self.context.wanted(step).any() for step in steps.values()):
            return 0, 0
        batches = {rank: list(zip(step.reqs, step.counts.tolist(), strict=True)) for rank, step in steps.items()}
        if disagreement := vote(batches):
            message = f"The requests and their token counts differ: {disagreement.sides(batches)}."
            self.report(_finding("rank_rows", "batch", disagreement, message, step=lead.step))
            return len(lead.tokens), 0
        self._compare_inputs(steps, lead)
        if any(step.journal for step in steps.values()):
            return 0, 0  # their digests count
        if any(not np.array_equal(step.rows, lead.rows) for step in others):
            return self.context.wanted_tokens(lead), 0  # the ranks have different VLLM_TAP_ROWS or VLLM_TAP_REQ
        return self.context.wanted_tokens(lead), self._checkpoints.compare(steps)

    def _compare_inputs(self, steps: dict[int, Step], lead: Step) -> None:
        for kind, what, read in _BY_TOKEN:
            lists = {rank: values.tolist() for rank, step in steps.items() if (values := read(step)).size}
            for token in range(len(lead.tokens)) if vote(lists) else ():
                self._put_to_vote(kind, what, lead, token, {rank: each[token] for rank, each in lists.items()})
        if vote({rank: _summary(step) for rank, step in steps.items()}):
            for kind, what, value in _BY_REQUEST:
                for request, token in enumerate((lead.query_start_loc + lead.counts - 1).tolist()):
                    values = {rank: value(step, request) for rank, step in steps.items()}
                    self._put_to_vote(kind, what, lead, token, {r: v for r, v in values.items() if v is not None})

    def _put_to_vote(self, kind: str, what: str, lead: Step, token: int, values: dict[int, Any]) -> None:
        req, disagreement = lead.req_of(token), vote(values)
        if disagreement and self.context.selects(req) and self._reported.is_new(req, (kind, *disagreement.suspects)):
            message = f"For {req}: {disagreement.sides(values)}."
            pos = int(lead.positions[token])
            self.report(_finding(kind, what, disagreement, message, step=lead.step, req=req, pos=pos))


def _summary(step: Step) -> Any:
    sampled = step.samples and (step.samples.row.tolist(), step.samples.sampled.tolist())
    return step.device_computed.tolist(), step.seq_lens.tolist(), sampled


def _finding(kind: str, what: str, disagreement: Disagreement, message: str, **fields: Any) -> Finding:
    where: dict[str, Any] = {"rank": disagreement.odd_rank, "ranks": disagreement.suspects}
    return Finding(kind, "fault", f"ranks disagree on the {what}", message, **where, **fields)
