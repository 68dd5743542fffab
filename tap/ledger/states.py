"""The books of one recurrent cache group: what each request left, and what each finished block holds."""

from collections.abc import Iterator

import numpy as np

from ..events import Event, Tally
from ..mixing import Hashes
from ..record import Ints, Step
from ..rows import Batch
from .entry import Column
from .pages import Words
from .tables import Tables

_BLOCK = np.dtype([("key", "<u8"), ("end", "<i8"), ("step", "<i8"), ("weights", "<i8")])  # end 0: nothing is known


class States:
    def __init__(self, group: int, tables: Tables, columns: list[Column], loads_pages: bool) -> None:
        self._group, self._tables, self._columns = group, tables, columns
        self._policy, seats = tables.policies[group], len(tables.reqs)
        self._left: Words | None = None  # [seats, states, layers]: after each of its last tokens that got logits
        self._ends = np.zeros(seats, np.int64)  # the tokens in the first of them
        self._counts = np.zeros(seats, np.int64)
        self._steps = np.zeros(seats, np.int64)
        blocks = self._policy.blocks if self._policy.moves and not loads_pages else 0
        self._blocks = np.zeros(blocks, _BLOCK)
        self._block_hashes = np.zeros((blocks, len(columns)), np.int32)
        self._writers = np.full(blocks, None, object)

    def forget_seat(self, seat: int) -> None:
        self._counts[seat] = 0

    def forget_blocks(self, blocks: Ints | int) -> None:
        if len(self._blocks):
            self._blocks["end"][blocks] = 0

    def check(self, step: Step, batch: Batch, found: Words, tally: Tally) -> Iterator[Event]:
        """`found` is [requests, layers]: the states that the step started from."""
        if self._left is None:
            return
        nth = step.device_computed - self._ends[batch.seats]  # above 0 when drafts were accepted
        known = np.flatnonzero((nth >= 0) & (nth < self._counts[batch.seats]))
        seats = batch.seats[known]
        differs = found[known] != self._left[seats, nth[known]]
        tally.states += len(known)
        for i in np.flatnonzero(differs.any(1)).tolist():
            request, places = known[i], np.flatnonzero(differs[i])
            live = np.arange(self._left.shape[1]) < self._counts[:, None]
            same = np.argwhere((self._left[:, :, places[0]] == found[request, places[0]]) & live)
            twins: list[tuple[str | None, int | None]] = [
                (self._tables.reqs[seat], int(self._ends[seat] + n - 1)) for seat, n in same[:1]
            ]
            twin = twins[0] if twins else (None, None)
            place = step.reqs[request], int(step.device_computed[request]), step.step
            yield Event("state_changed", *place, self._names(places), None, *twin, {"left": int(self._steps[seats[i]])})

    def check_hit(self, seat: int, keys: Hashes, found: Words, step: Step, tally: Tally) -> Iterator[Event]:
        """A prefix hit starts from the state that another request left in a block."""
        block = self._tables.blocks[self._group][seat, (len(keys) - 1) // self._policy.page] if len(self._blocks) else 0
        if not block or self._blocks["end"][block] != len(keys):
            tally.foreign += 1
            return
        tally.hits += 1
        key, _, left, weights = self._blocks[block].item()
        req, writer = self._tables.reqs[seat], (self._writers[block], len(keys) - 1)
        detail = {"rows": 1, "cached": len(keys), "weights": [weights, step.weights], "left": left}
        if key and keys[-1] and key != keys[-1]:
            yield Event("wrong_prefix", req, len(keys) - 1, step.step, [], None, *writer, detail)
        elif weights != step.weights:
            yield Event("old_weights_prefix", req, len(keys) - 1, step.step, [], None, *writer, detail)
        if (places := np.flatnonzero(found != self._block_hashes[block])).size:
            yield Event("state_changed", req, len(keys), step.step, self._names(places), detail={"left": left})

    def leave(self, step: Step, batch: Batch, left: Words, keys: Hashes) -> None:
        """`left` is [requests, states, layers], and `keys` has an entry for each token."""
        if self._left is None:
            self._left = np.zeros((len(self._ends), *left.shape[1:]), np.int32)
        seats, ends = batch.seats, step.device_computed + step.counts
        self._left[seats], self._steps[seats] = left, step.step
        self._ends[seats], self._counts[seats] = ends - batch.logit_counts + 1, np.maximum(batch.logit_counts, 1)
        if len(self._blocks):  # a step without drafts that ends a block leaves it as it will stay
            done = np.flatnonzero((ends % self._policy.page == 0) & (batch.logit_counts == 1))
            blocks = self._tables.slots(self._group, seats[done], ends[done] - 1) // self._policy.page
            for request, block in zip(done[blocks > 0].tolist(), blocks[blocks > 0].tolist(), strict=True):
                last = step.starts[request] + step.counts[request] - 1
                self._blocks[block] = keys[last], ends[request], step.step, step.weights
                self._block_hashes[block], self._writers[block] = left[request, 0], step.reqs[request]

    def _names(self, places: Ints) -> list[str]:
        return [self._columns[place].checkpoint for place in places]
