"""Chooses a step's rows from what the host already knows, with no Python for each row."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .kernels.sources import HELD, LOGITS, ORDER_HEAD, STATES, TOKENS
from .record import Admission, Flags, Ints
from .settings import Settings
from .steps import StepRange

DUMP_MARK = "tapdump"
TWIN_ROWS_HELD = 16


class Batch(NamedTuple):
    """The host's view of a step. Each array has one entry for each request, and is the recorder's to keep."""

    reqs: list[str]
    seats: Ints  # the engine's index for the request, below its limit of requests
    counts: Ints
    logit_counts: Ints  # its last tokens, which get logits
    prefill: Flags
    computed: Ints
    padded_tokens: int


@dataclass(frozen=True)
class Plan:
    rows: Ints  # the tokens to fingerprint
    held: Ints  # the rows whose vectors go to the host, as indices into `rows`
    ordered: Flags  # for each held row: to be dumped whatever happens, not just if twins split
    order: Ints  # all of this as the kernels read it


class Roster:
    """What the settings ask for each live request."""

    def __init__(self, settings: Settings, seats: int, decode_tokens: int = 1) -> None:
        self._settings, self._decode_tokens = settings, decode_tokens
        self._wanted = np.zeros(seats, bool)
        self._marked = np.zeros(seats, bool)
        self._family = np.zeros(seats, np.int64)  # a hash of the prompt; 0 once it can have no twin
        self._names = [""] * seats
        self._last: tuple[object, Plan] | None = None
        self._may_have_twins = False
        # The writer's thread sets these two.
        self.watch_twins = settings.vectors == "split"
        self.parted: deque[tuple[int, str]] = deque()

    def admit(self, seat: int, admission: Admission) -> None:
        self._names[seat], self._last = admission.req, None
        self._marked[seat] = DUMP_MARK in admission.req
        self._wanted[seat] = self._settings.req in admission.req or self._marked[seat]
        self._family[seat] = hash(tuple(admission.tokens[: admission.prompt_len])) if self.watch_twins else 0

    def plan(self, step: int, batch: Batch) -> Plan:
        """The last step's very plan, if it still holds. While the same requests decode, it does."""
        while self.parted:
            seat, req = self.parted.popleft()
            if self._names[seat] == req:
                self._family[seat], self._last = 0, None
        dumping = isinstance(self._settings.vectors, StepRange) and step in self._settings.vectors
        arrays = batch.seats, batch.counts, batch.logit_counts, batch.prefill
        key = (dumping, self.watch_twins, batch.padded_tokens, *map(np.ndarray.tobytes, arrays))
        if self._last is None or self._last[0] != key or self._may_have_twins:
            self._last = key, self._make_plan(batch, dumping)
        return self._last[1]

    def _make_plan(self, batch: Batch, dumping: bool) -> Plan:
        limit = self._settings.rows
        limited = batch.counts if limit is None else np.minimum(batch.counts, limit)
        taken = np.where(batch.prefill, limited, batch.counts) * self._wanted[batch.seats]
        owners = np.arange(len(taken)).repeat(taken)
        from_end = taken.cumsum()[owners] - np.arange(len(owners))  # 1 for a request's last token
        seats, ends, logit_ends = batch.seats[owners], batch.counts.cumsum(), batch.logit_counts.cumsum()

        ordered = wanted = self._marked[seats] | dumping
        families = [family for family in self._family[batch.seats].tolist() if family]
        self._may_have_twins = self.watch_twins and len(set(families)) < len(families)
        if self._may_have_twins:
            wanted = ordered | self._likely_twins(seats, (batch.computed + batch.counts)[owners] - from_end)
        held = wanted.nonzero()[0]

        order = np.full((ORDER_HEAD + len(owners), 4), -1)
        order[:ORDER_HEAD] = (batch.padded_tokens, logit_ends[-1], 0, len(held)), (len(owners), 0, 0, 0)
        entries, nth_logit = order[ORDER_HEAD:], batch.logit_counts[owners] - from_end
        entries[:, TOKENS] = rows = ends[owners] - from_end
        entries[:, LOGITS] = np.where(nth_logit >= 0, logit_ends[owners] - from_end, -1)
        # A recurrent layer keeps one state for each of a request's tokens that get logits.
        entries[:, STATES] = np.where(nth_logit >= 0, owners * self._decode_tokens + nth_logit, -1)
        entries[held, HELD] = np.arange(len(held))
        return Plan(rows, held, ordered[held], order)

    def _likely_twins(self, seats: Ints, positions: Ints) -> Flags:
        """Rows that share a prompt and a position. Only the writer learns whether they share all their tokens."""
        chosen, families = np.zeros(len(seats), bool), self._family[seats]
        order = np.lexsort((families, -positions))
        same = (np.diff(families[order]) == 0) & (np.diff(positions[order]) == 0) & (families[order][1:] != 0)
        pairs = np.flatnonzero(same)[: TWIN_ROWS_HELD // 2]
        chosen[order[pairs]] = chosen[order[pairs + 1]] = True
        return chosen
