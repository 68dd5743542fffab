"""The ledger of one recurrent cache group: the state that each request last wrote, and each full block's state."""

from collections.abc import Iterator

import numpy as np

from tapreport.tap.format.audit import AuditCounts, Event
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Flags, Hashes, Ints
from tapreport.tap.messages.audit import HashColumn
from tapreport.tap.messages.block_tables import BlockTables
from tapreport.tap.messages.step import Batch

from .hashes import SAMPLE, WHOLE
from .kv_blocks import Words

_BLOCK = np.dtype([("key", "<u8"), ("end", "<i8"), ("step", "<i8"), ("weights", "<i8")])  # end 0: nothing is known
_UNKNOWN = np.iinfo(np.int64).max


class StateLedger:
    def __init__(self, group: int, tables: BlockTables, columns: list[HashColumn], loads_blocks: bool) -> None:
        self._group, self._tables, self._columns = group, tables, columns
        self._spec, max_num_reqs = tables.specs[group], len(tables.reqs)
        self._widths = np.array([column.width for column in columns])
        self._left: Words | None = None  # [requests, states, 2, layers]: after each token that got logits
        self._ends = np.zeros(max_num_reqs, np.int64)  # the tokens in the first of them
        self._counts = np.zeros(max_num_reqs, np.int64)
        self._steps = np.zeros(max_num_reqs, np.int64)
        blocks = self._spec.num_blocks if self._spec.moves and not loads_blocks else 0
        self._blocks = np.zeros(blocks, _BLOCK)
        self._block_hashes = np.zeros((blocks, 2, len(columns)), np.int32)
        self._writers = np.full(blocks, None, object)
        self._reached = np.full(blocks, _UNKNOWN)  # the most tokens that a state written to the block can stand for

    def forget_request(self, req_index: int) -> None:
        self._counts[req_index] = 0

    def forget_blocks(self, blocks: Ints | int) -> None:
        if len(self._blocks):
            self._blocks["end"][blocks], self._reached[blocks] = 0, _UNKNOWN

    def assign(self, blocks: Ints, req: str) -> None:
        """The request is to write its states to these blocks."""
        if len(self._blocks):
            self.forget_blocks(blocks)
            self._reached[blocks], self._writers[blocks] = 0, req

    def check(self, step: Step, batch: Batch, found: Words, counts: AuditCounts) -> Iterator[Event]:
        """`found` is [requests, 2, layers]: the states that the step started from."""
        if self._left is None:
            return
        nth = step.device_computed - self._ends[batch.req_indices]  # above 0 when drafts were accepted
        known = np.flatnonzero((nth >= 0) & (nth < self._counts[batch.req_indices]))
        req_indices = batch.req_indices[known]
        differs = self._compare(found[known], self._left[req_indices, nth[known]], counts)
        counts.states += len(known)
        for i in np.flatnonzero(differs.any(1)).tolist():
            request, places = known[i], np.flatnonzero(differs[i])
            live = np.arange(self._left.shape[1]) < self._counts[:, None]
            same = np.argwhere((self._left[..., SAMPLE, places[0]] == found[request, SAMPLE, places[0]]) & live)
            if found[request, SAMPLE, places[0]] == self._left[req_indices[i], nth[request], SAMPLE, places[0]]:
                same = same[:0]  # it is its own state, with a change that the sample does not show
            sources: list[tuple[str | None, int | None]] = [
                (self._tables.reqs[req_index], int(self._ends[req_index] + n - 1)) for req_index, n in same[:1]
            ]
            source = sources[0] if sources else (None, None)
            place = step.reqs[request], int(step.device_computed[request]), step.step
            yield Event(
                "state_changed", *place, self._names(places), None, *source, {"left": int(self._steps[req_indices[i]])}
            )

    def check_hit(self, req_index: int, keys: Hashes, found: Words, step: Step, counts: AuditCounts) -> Iterator[Event]:
        """A prefix hit starts from the state that another request left in a block."""
        block = (
            self._tables.blocks[self._group][req_index, (len(keys) - 1) // self._spec.block_size]
            if len(self._blocks)
            else -1
        )
        if self._spec.is_real(block) and self._reached[block] < len(keys):
            counts.hits += 1
            place = self._tables.reqs[req_index], len(keys), step.step, self._names(np.arange(len(self._columns)))
            yield Event("state_changed", *place, detail={"unwritten": True, "writer": self._writers[block]})
            return
        if not self._spec.is_real(block) or self._blocks["end"][block] != len(keys):
            counts.foreign += 1
            return
        counts.hits += 1
        key, _, left, weights = self._blocks[block].item()
        req, writer = self._tables.reqs[req_index], (self._writers[block], len(keys) - 1)
        detail = {"rows": 1, "cached": len(keys), "weights": [weights, step.weight_version], "left": left}
        if key and keys[-1] and key != keys[-1]:
            yield Event("wrong_prefix", req, len(keys) - 1, step.step, [], None, *writer, detail)
        elif weights != step.weight_version:
            yield Event("old_weights_prefix", req, len(keys) - 1, step.step, [], None, *writer, detail)
        if (places := np.flatnonzero(self._compare(found, self._block_hashes[block], counts))).size:
            yield Event("state_changed", req, len(keys), step.step, self._names(places), detail={"left": left})

    def write(self, step: Step, batch: Batch, left: Words, keys: Hashes) -> None:
        """`left` is [requests, states, 2, layers], and `keys` has an entry for each token."""
        if self._left is None:
            self._left = np.zeros((len(self._ends), *left.shape[1:]), np.int32)
        req_indices, ends = batch.req_indices, step.device_computed + step.counts
        self._left[req_indices], self._steps[req_indices] = left, step.step
        self._ends[req_indices] = ends - batch.num_logits + 1
        self._counts[req_indices] = np.maximum(batch.num_logits, 1)
        if len(self._blocks):
            touched = self._tables.slots(self._group, req_indices[step.token_to_req], step.positions)
            blocks = touched[touched >= 0] // self._spec.block_size
            self._reached[blocks] = np.maximum(self._reached[blocks], ends[step.token_to_req[touched >= 0]])
            # A step without drafts that ends a block leaves it as it will stay.
            done = np.flatnonzero((ends % self._spec.block_size == 0) & (batch.num_logits == 1))
            blocks = self._tables.slots(self._group, req_indices[done], ends[done] - 1) // self._spec.block_size
            for request, block in zip(
                done[self._spec.is_real(blocks)].tolist(), blocks[self._spec.is_real(blocks)].tolist(), strict=True
            ):
                last = step.query_start_loc[request] + step.counts[request] - 1
                self._blocks[block] = keys[last], ends[request], step.step, step.weight_version
                self._block_hashes[block], self._writers[block] = left[request, 0], step.reqs[request]

    def _compare(self, found: Words, left: Words, counts: AuditCounts) -> Flags:
        """[..., layers]: whether each state differs, as far as it was read both times."""
        is_whole = (found[..., WHOLE, :] != 0) & (left[..., WHOLE, :] != 0)
        counts.state_elements += int(self._widths.sum()) * (is_whole.size // len(self._widths))
        counts.unread_state_elements += int((~is_whole @ self._widths).sum())
        differs = found != left
        return np.asarray(differs[..., SAMPLE, :] | differs[..., WHOLE, :] & is_whole)

    def _names(self, places: Ints) -> list[str]:
        return [self._columns[place].checkpoint for place in places]
