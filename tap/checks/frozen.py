"""A checkpoint depends on the token, so one that keeps its bits from step to step comes from a stale buffer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tapreport.tap.format import roles
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import REPLICATED, Header, Step, has_role
from tapreport.tap.format.request_rows import RequestRows
from tapreport.tap.format.types import Ints
from tapreport.tap.noise import limits

Cause = Literal["stale", "unwritten", "zeros"]


@dataclass(frozen=True)
class _Streak:
    """From this step and position on, a checkpoint has repeated the row before."""

    step: int
    pos: int
    tokens: set[int]


class FrozenRows:
    """Follows one pipeline stage. Its ranks' hashes are added up: a shard alone, of one head say, may stand still."""

    def __init__(self, header: Header, alone: bool = False) -> None:
        """`alone` says that it will see one rank only."""
        self._checkpoints = header.checkpoints
        whole = [
            not alone or header.sizes.tp == 1 or c.layout == REPLICATED or c.role == roles.KV
            for c in header.checkpoints
        ]
        self._judged = np.array([not c.discrete for c in header.checkpoints], bool) & np.array(
            whole, bool
        )  # ids may well repeat
        self._scales = has_role(header.checkpoints, roles.SCALE)
        self._last = RequestRows(np.zeros(len(header.checkpoints) + 1, np.uint64))  # hashes, then the token plus 1
        self._streaks: dict[str, dict[int, _Streak]] = {}
        self.compared = np.zeros(0, np.int64)  # the requests of the last step that had a row before, by their place

    def forget(self, reqs: list[str]) -> None:
        self._last.forget(reqs)
        for req in reqs:
            self._streaks.pop(req, None)

    def advance(self, steps: list[Step]) -> Iterator[Event]:
        """An event for each row that has stood still for long enough. Its `cause` may be `zeros`, which is no fault."""
        lead = steps[0]
        rows = _one_row_each(lead)
        owners, hashes = lead.row_to_req[rows], lead.fingerprints.hashes
        hashes = sum((step.fingerprints.hashes for step in steps[1:]), hashes)
        hashes = hashes if len(rows) == len(hashes) else hashes[rows]
        places, tokens = self._last.places(lead.reqs)[owners], lead.tokens[lead.rows[rows]]
        before = self._last.rows.take(places, 0)
        self._last.rows[places, :-1], self._last.rows[places, -1] = hashes, tokens + 1
        self.compared = owners[before[:, -1] != 0]
        reqs = [lead.reqs[owner] for owner in owners.tolist()] if self._streaks else []
        earlier = {req: self._streaks.pop(req) for req in reqs if req in self._streaks}
        if not (same := hashes == before[:, :-1]).any():
            return
        same &= (hashes != 0) & self._judged
        if same[:, self._scales].any():  # they may well repeat, but are never zeros
            same[:, self._scales] &= lead.fingerprints.sketches["norm"][np.ix_(rows, self._scales)] == 0
        for i in np.flatnonzero(same.any(1)).tolist():
            row, req = int(rows[i]), lead.reqs[owners[i]]
            old, start = earlier.get(req, {}), (lead.step, int(lead.positions[lead.rows[row]]))
            columns = np.flatnonzero(same[i] & (lead.fingerprints.nonfinite[row] == 0)).tolist()
            self._streaks[req] = {c: old.get(c) or _Streak(*start, {int(before[i, -1]) - 1}) for c in columns}
            for streak in self._streaks[req].values():
                if len(streak.tokens) < limits.FEWEST_FROZEN_TOKENS:
                    streak.tokens.add(int(tokens[i]))
            if frozen := {c: s for c, s in self._streaks[req].items() if len(s.tokens) >= limits.FEWEST_FROZEN_TOKENS}:
                column, cause = self._diagnose(steps, row, list(frozen))
                streak, name = frozen[column], self._checkpoints[column].name
                detail = {"cause": cause, "tokens": sorted(streak.tokens), "row": row}
                yield Event("frozen", req, streak.pos, streak.step, [name], detail=detail)

    def _diagnose(self, steps: list[Step], row: int, frozen: list[int]) -> tuple[int, Cause]:
        zero = ~np.any([step.fingerprints.norms(row) for step in steps], 0)
        cached = [c for c in frozen if zero[c] and self._checkpoints[c].role in (roles.KV, roles.SCALE)]
        # Tokens whose embeddings are zeros leave such rows too, but only in the first layer.
        unwritten = cached if any(self._checkpoints[column].layer for column in cached) else []
        if bad := [column for column in frozen if column in unwritten or not zero[column]]:
            return bad[0], "unwritten" if zero[bad[0]] else "stale"
        return frozen[0], "zeros"  # a block that was pruned, or added with zero weights, is healthy and gives zeros


def _one_row_each(step: Step) -> Ints:
    """A chunk's last fingerprinted row, and a decode's first: the drafts after it may be placeholders."""
    owners = step.row_to_req
    if len(step.tokens) == len(step.reqs):
        return np.arange(len(owners))
    edges = np.ones(len(owners) + 1, bool)
    edges[1:-1] = owners[1:] != owners[:-1]
    return np.where(step.prefill[owners], edges[1:], edges[:-1]).nonzero()[0]
