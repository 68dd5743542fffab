"""Tensor-parallel ranks run one batch, so they agree on its inputs, sampled tokens and replicated checkpoints."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.tap.format.records import Step

from .base import Check, Context, Reported
from .rank_checkpoints import ReplicatedCheckpoints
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
        self._reported = Reported()
        self._fingerprinted = 0

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        self._checkpoints.close(group.first_rank.finished)
        stages: dict[int, dict[int, Step]] = defaultdict(dict)
        for rank, step in group.records.items():
            stages[self._headers[rank].coords.pp][rank] = step
        counted = [self._compare(steps) for steps in stages.values() if len(steps) > 1]
        self.rows += max((rows for rows, _ in counted), default=0)
        self._fingerprinted += max((fingerprinted for _, fingerprinted in counted), default=0)

    def finish(self) -> None:
        self._checkpoints.close(None)

    def coverage(self) -> list[Coverage]:
        detail = (
            f"fed and sampled tokens, positions and slots of {count(self.rows, 'row')} "
            f"on {count(len(self._headers), 'rank')}; "
            f"{count(self._checkpoints.count, 'replicated checkpoint')} of {count(self._fingerprinted, 'row')}"
        )
        otherwise = "one rank file" if len(self._headers) == 1 else "no row is on two tensor-parallel ranks"
        return [Coverage.of("ranks", self.rows, detail, otherwise)]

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
        if any(not np.array_equal(step.rows, lead.rows) for step in others):
            return self.context.wanted_tokens(lead), 0  # the ranks have different VLLM_TAP_ROWS or VLLM_TAP_REQ
        return self.context.wanted_tokens(lead), self._checkpoints.compare(steps)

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


def _summary(step: Step) -> Any:
    sampled = step.samples and (step.samples.row.tolist(), step.samples.sampled.tolist())
    return step.device_computed.tolist(), step.seq_lens.tolist(), sampled


def _finding(kind: str, what: str, disagreement: Disagreement, message: str, **fields: Any) -> Finding:
    where: dict[str, Any] = {"rank": disagreement.odd_rank, "ranks": disagreement.suspects}
    return Finding(kind, "fault", f"ranks disagree on the {what}", message, **where, **fields)
