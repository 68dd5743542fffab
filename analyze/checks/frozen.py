"""A checkpoint depends on the token, so one that keeps its bits from step to step comes from a stale buffer."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding, Severity
from tapreport.analyze.result.phrases import count, listed
from tapreport.tap.format import roles
from tapreport.tap.format.records import REPLICATED, Header, Step
from tapreport.tap.format.types import Hashes, Ints
from tapreport.tap.noise import limits

from .base import Check, Context, Reported, deeper


@dataclass(frozen=True)
class _Diagnosis:
    severity: Severity
    what: str
    advice: str | None = None


_STALE = _Diagnosis("fault", "frozen")
_ZEROS = _Diagnosis("note", "all zeros")
_UNWRITTEN = _Diagnosis(
    "fault", "all zeros in the cache", "the layer's writes do not reach its cache: try another attention backend"
)


@dataclass(frozen=True)
class _Streak:
    """From this step and position on, a checkpoint has repeated the row before."""

    step: int
    pos: int
    tokens: set[int]


class _Stage:
    """One pipeline stage. Its ranks' hashes are added up: a shard alone, of one saturated head say, may stand still."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self._continuous = np.array([not c.discrete for c in header.checkpoints], bool)  # ids may well repeat
        self._unseen = np.zeros(len(header.checkpoints), np.uint64), -1
        self._last: dict[str, tuple[Hashes, int]] = {}
        # The last step's rows stay together, since the next step mostly has the same requests.
        self._batch: tuple[list[str], Hashes, list[int]] | None = None
        self._streaks: dict[str, dict[int, _Streak]] = {}
        self.compared: list[str] = []  # the requests of the last step that had a row before

    def forget(self, reqs: list[str]) -> None:
        for req in reqs:
            self._break_up_batch()
            self._last.pop(req, None)
            self._streaks.pop(req, None)

    def advance(self, steps: list[Step]) -> Iterator[tuple[int, dict[int, _Streak]]]:
        """Each row that repeats its request's last one somewhere, with the streaks by checkpoint."""
        lead = steps[0]
        rows = _one_row_each(lead)
        reqs = [lead.reqs[owner] for owner in lead.row_to_req[rows].tolist()]
        hashes = sum((step.fingerprints.hashes for step in steps[1:]), lead.fingerprints.hashes)[rows]
        tokens = lead.tokens[lead.rows[rows]].tolist()
        before, tokens_before = self._before(reqs)
        self._batch = reqs, hashes, tokens
        earlier = {req: self._streaks.pop(req) for req in reqs if req in self._streaks}
        if not np.count_nonzero(same := hashes == before):
            return
        same &= (hashes != 0) & self._continuous
        for i in np.flatnonzero(same.any(1)).tolist():
            row, old = int(rows[i]), earlier.get(reqs[i], {})
            start = lead.step, int(lead.positions[lead.rows[row]])
            columns = np.flatnonzero(same[i] & (lead.fingerprints.nonfinite[row] == 0)).tolist()
            streaks = self._streaks[reqs[i]] = {c: old.get(c) or _Streak(*start, {tokens_before[i]}) for c in columns}
            for streak in streaks.values():
                if len(streak.tokens) < limits.FEWEST_FROZEN_TOKENS:
                    streak.tokens.add(tokens[i])
            yield row, streaks

    def _before(self, reqs: list[str]) -> tuple[Hashes, list[int]]:
        """Each request's last row and token."""
        if self._batch and self._batch[0] == reqs:
            self.compared = reqs
            return self._batch[1:]
        self._break_up_batch()
        self.compared = [req for req in reqs if req in self._last]
        rows, tokens = zip(*(self._last.get(req, self._unseen) for req in reqs), strict=True)
        return np.array(rows), list(tokens)

    def _break_up_batch(self) -> None:
        if self._batch:
            reqs, hashes, tokens = self._batch
            self._last.update(zip(reqs, zip(hashes, tokens, strict=True), strict=True))
            self._batch = None


def _one_row_each(step: Step) -> Ints:
    """A chunk's last fingerprinted row, and a decode's first: the drafts after it may be placeholders."""
    owners = step.row_to_req
    if len(step.tokens) == len(step.reqs):
        return np.arange(len(owners))
    edges = np.diff(owners, prepend=-1, append=-1) != 0
    return np.flatnonzero(np.where(step.prefill[owners], edges[1:], edges[:-1]))


class FrozenCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers = context.run.headers
        self._stages = {rank: _Stage(header) for rank, header in self._headers.items()}
        self._reported = Reported()
        self._noted: set[str] = set()

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        stages: dict[int, list[int]] = defaultdict(list)
        for rank, step in group.records.items():
            self._stages[rank].forget(step.finished)
            if len(step.rows):
                stages[self._headers[rank].coords.pp].append(rank)
        rows = 0
        for ranks in stages.values():
            stage, lead = self._stages[ranks[0]], group.records[ranks[0]]
            steps = [
                s
                for rank in ranks
                if (s := group.records[rank]).fingerprints.hashes.shape == lead.fingerprints.hashes.shape
            ]
            for row, streaks in stage.advance(steps):
                if frozen := {
                    column: s for column, s in streaks.items() if len(s.tokens) >= limits.FEWEST_FROZEN_TOKENS
                }:
                    self._judge(stage.header, steps, row, frozen)
            rows = max(rows, sum(self.context.req in req for req in stage.compared))
        self.rows += rows

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')} against the same request's step before"
        return [Coverage.of("frozen", self.rows, detail, "no request has fingerprints in two steps")]

    def _judge(self, header: Header, steps: list[Step], row: int, frozen: dict[int, _Streak]) -> None:
        req = steps[0].req_of(steps[0].rows[row])
        if self.context.req not in req or self._reported.has(req):
            return
        zero = ~np.any([step.fingerprints.norms(row) for step in steps], 0)
        cached = [column for column in frozen if zero[column] and header.checkpoints[column].role == roles.KV]
        # Tokens whose embeddings are zeros leave such rows too, but only in the first layer.
        unwritten = cached if any(header.checkpoints[column].layer for column in cached) else []
        if bad := [column for column in frozen if column in unwritten or not zero[column]]:
            self._reported.is_new(req)
            self._explain(header, steps[0], row, bad[0], frozen[bad[0]], _UNWRITTEN if zero[bad[0]] else _STALE)
            return
        # A block that was pruned, or added with zero weights, is healthy and gives zeros.
        column = next(iter(frozen))
        if (checkpoint := header.checkpoints[column]).layout == REPLICATED and checkpoint.name not in self._noted:
            self._noted.add(checkpoint.name)
            self._explain(header, steps[0], row, column, frozen[column], _ZEROS)

    def _explain(
        self, header: Header, step: Step, row: int, column: int, streak: _Streak, diagnosis: _Diagnosis
    ) -> None:
        order, req = self.context.order, step.req_of(step.rows[row])
        checkpoint_index = int(order.spread(header.rank, np.arange(len(header.checkpoints)) == column, False).argmax())
        where = order.locate(checkpoint_index, order.spread(header.rank, step.fingerprints.hashes[row] != 0, True))
        finding = Finding(
            "frozen",
            diagnosis.severity,
            f"{where['checkpoint']} is {diagnosis.what}",
            f"From position {streak.pos} on, {req} has the same bits at {where['checkpoint']} as in the step before, "
            f"although its tokens differ ({listed(sorted(streak.tokens))}).",
            step=streak.step,
            rank=header.rank,
            req=req,
            pos=streak.pos,
            evidence={"tokens": sorted(streak.tokens), "seen_at_step": step.step},
            next=diagnosis.advice or deeper(header),
            **where,
        )
        self.report(finding, checkpoint_index)
