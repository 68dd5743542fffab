"""Chooses a step's rows from what the host already knows, with no Python for each row."""

from typing import NamedTuple

import numpy as np

from tapreport.tap.format.records import DUMP_MARK
from tapreport.tap.format.step_range import StepRange
from tapreport.tap.format.types import Flags, Ints
from tapreport.tap.kernels.descs import HELD, LOGITS, ROW_MAP_HEAD, STATES, TOKENS
from tapreport.tap.messages.step import Batch, RowSelection
from tapreport.tap.settings import Settings

_MOST_TWIN_ROWS = 16


class RowPlan(NamedTuple):
    selection: RowSelection
    row_map: Ints  # the same as the kernels read it


class RowSelector:
    """What the settings ask for each live request."""

    def __init__(self, settings: Settings, max_num_reqs: int, decode_query_len: int = 1) -> None:
        self._settings, self._decode_query_len = settings, decode_query_len
        self._wanted = np.zeros(max_num_reqs, bool)
        self._marked = np.zeros(max_num_reqs, bool)
        self._prompt_hashes = np.zeros(max_num_reqs, np.int64)  # 0 once it can have no twin
        self._last: tuple[object, RowPlan] | None = None
        self._may_have_twins = False
        self.watch_twins = settings.vectors == "split"

    def change_settings(self, settings: Settings, req_id_to_index: dict[str, int]) -> None:
        self._settings, self._last = settings, None
        for req, req_index in req_id_to_index.items():
            self._wanted[req_index] = settings.req in req or self._marked[req_index]

    def add_request(self, req_index: int, req: str, prompt: list[int]) -> None:
        self._last = None
        self._marked[req_index] = DUMP_MARK in req
        self._wanted[req_index] = self._settings.req in req or self._marked[req_index]
        self._prompt_hashes[req_index] = hash(tuple(prompt)) if self.watch_twins and prompt else 0

    def forget_twin(self, req_index: int) -> None:
        """The request shares its prompt with another, but no longer its output."""
        self._prompt_hashes[req_index], self._last = 0, None

    def select(self, step: int, batch: Batch) -> RowPlan:
        """Returns the last step's object if it still holds, as it does while the same requests decode."""
        dumping = isinstance(self._settings.vectors, StepRange) and step in self._settings.vectors
        arrays = batch.req_indices, batch.num_scheduled_tokens, batch.num_logits, batch.prefill
        key = (dumping, self.watch_twins, batch.num_tokens_after_padding, *map(np.ndarray.tobytes, arrays))
        if self._last is None or self._last[0] != key or self._may_have_twins:
            self._last = key, self._select_rows(batch, dumping)
        return self._last[1]

    def _select_rows(self, batch: Batch, dumping: bool) -> RowPlan:
        limit = self._settings.rows
        limited = batch.num_scheduled_tokens if limit is None else np.minimum(batch.num_scheduled_tokens, limit)
        taken = np.where(batch.prefill, limited, batch.num_scheduled_tokens) * self._wanted[batch.req_indices]
        owners = np.arange(len(taken)).repeat(taken)
        from_end = taken.cumsum()[owners] - np.arange(len(owners))  # 1 for a request's last token
        req_indices = batch.req_indices[owners]
        ends = batch.num_scheduled_tokens.cumsum()
        logit_ends = batch.num_logits.cumsum()

        forced_dump = wanted = self._marked[req_indices] | dumping
        prompt_hashes = [prompt_hash for prompt_hash in self._prompt_hashes[batch.req_indices].tolist() if prompt_hash]
        self._may_have_twins = self.watch_twins and len(set(prompt_hashes)) < len(prompt_hashes)
        if self._may_have_twins:
            wanted = forced_dump | self._likely_twins(
                req_indices, (batch.num_computed_tokens + batch.num_scheduled_tokens)[owners] - from_end
            )
        dump_candidates = wanted.nonzero()[0]

        row_map = np.full((ROW_MAP_HEAD + len(owners), 4), -1)
        row_map[:ROW_MAP_HEAD] = (
            (batch.num_tokens_after_padding, logit_ends[-1], 0, len(dump_candidates)),
            (len(owners), 0, 0, 0),
        )
        entries, nth_logit = row_map[ROW_MAP_HEAD:], batch.num_logits[owners] - from_end
        entries[:, TOKENS] = rows = ends[owners] - from_end
        entries[:, LOGITS] = np.where(nth_logit >= 0, logit_ends[owners] - from_end, -1)
        # A recurrent layer keeps one state for each of a request's tokens that get logits.
        entries[:, STATES] = np.where(nth_logit >= 0, owners * self._decode_query_len + nth_logit, -1)
        entries[dump_candidates, HELD] = np.arange(len(dump_candidates))
        return RowPlan(RowSelection(rows, dump_candidates, forced_dump[dump_candidates]), row_map)

    def _likely_twins(self, req_indices: Ints, positions: Ints) -> Flags:
        """Rows that share a prompt and a position. Only the writer learns whether they share all their tokens."""
        chosen, prompt_hashes = np.zeros(len(req_indices), bool), self._prompt_hashes[req_indices]
        order = np.lexsort((prompt_hashes, -positions))
        same = (np.diff(prompt_hashes[order]) == 0) & (np.diff(positions[order]) == 0) & (prompt_hashes[order][1:] != 0)
        pairs = np.flatnonzero(same)[: _MOST_TWIN_ROWS // 2]
        chosen[order[pairs]] = chosen[order[pairs + 1]] = True
        return chosen
