"""The books of one paged cache group: for each slot, 20 bytes and a 4-byte hash for each layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..events import Event, Tally
from ..mixing import Hashes, mix
from ..record import Ints, Step
from .entry import Column
from .tables import Rows, Tables

Words = NDArray[np.int32]
_SLOT = np.dtype([("key", "<u8"), ("pos", "<i4"), ("seen", "<u4"), ("weights", "<u4")])  # seen 0: nothing is known


class Pages:
    def __init__(self, group: int, tables: Tables, columns: list[Column], loads_pages: bool) -> None:
        self._group, self._tables, self._columns, self._loads_pages = group, tables, columns, loads_pages
        self._page, blocks = tables.policies[group].page, tables.policies[group].blocks
        self._hashes = np.zeros((blocks * self._page, len(columns)), np.int32)
        self._slots = np.zeros(blocks * self._page, _SLOT)
        self._writers = np.full(blocks, None, object)  # the last request that wrote to each block
        self._holders = np.zeros(blocks, np.int32)

    def release(self, blocks: Ints) -> None:
        np.subtract.at(self._holders, blocks, 1)

    def assign(self, seat: int, first: int, end: int, cached: int, step: int) -> Iterator[Event]:
        """A request has got columns `first` to `end` to write in, from position `cached` on."""
        blocks = self._tables.blocks[self._group][seat, first:end]
        busy = (self._holders[blocks] > 0) & (blocks > 0)
        np.add.at(self._holders, blocks, 1)
        if (shared := np.flatnonzero((self._holders[blocks] > 1) & (blocks > 0))).size:
            yield self._shared(seat, first + int(shared[-1]), step)
        slots = (blocks[~busy, None].astype(np.int64) * self._page + np.arange(self._page)).ravel()
        kept = max(cached - first * self._page, 0) if not (self._loads_pages or busy[:1].any()) else 0
        self._slots["seen"][slots[kept:]] = 0

    def share(self, blocks: Ints) -> None:
        """A request has got blocks that it will only read."""
        if self._loads_pages:
            self._slots["seen"].reshape(-1, self._page)[blocks[self._holders[blocks] == 0]] = 0
        np.add.at(self._holders, blocks, 1)

    def copy(self, source: int, target: int) -> None:
        for book in (self._hashes, self._slots):
            book[target * self._page :][: self._page] = book[source * self._page :][: self._page]
        self._writers[target] = self._writers[source]

    def write(self, step: Step, seats: Ints, slots: Ints, keys: Hashes, hashes: Words, tally: Tally) -> Iterator[Event]:
        """Enters a step's rows. `seats` has an entry for each token."""
        expected = self._tables.slots(self._group, seats, step.positions)
        if (wrong := (slots != expected) | (slots < 0)).any():
            yield from self._misplaced(step, seats, slots, expected, np.flatnonzero(wrong))
        tally.slots += len(slots)
        real = np.flatnonzero((slots >= self._page) & (slots < len(self._slots)))
        rows = np.empty(len(real), _SLOT)
        rows["key"], rows["pos"], rows["seen"], rows["weights"] = (
            keys[real],
            step.positions[real],
            step.step,
            step.weights,
        )
        self._slots[slots[real]], self._hashes[slots[real]] = rows, hashes[real]
        self._writers[slots[real] // self._page] = np.array(step.reqs, object)[step.owners[real]]
        tally.written += len(real)

    def check_hit(self, seat: int, keys: Hashes, step: Step, tally: Tally) -> Iterator[Event]:
        """`keys` are those of the positions that the request did not compute."""
        positions = np.arange(self._tables.firsts[self._group][seat] * self._page, len(keys))
        slots = self._tables.slots(self._group, np.full_like(positions, seat), positions)
        positions, slots = positions[slots >= 0], slots[slots >= 0]
        rows = self._slots[slots]
        known = (rows["seen"] > 0) & (rows["key"] != 0) & (keys[positions] != 0)
        tally.hits += int(known.sum())
        tally.foreign += int((~known).sum())
        wrong, old = known & (rows["key"] != keys[positions]), known & (rows["weights"] != step.weights)
        for kind, found in (("wrong_prefix", wrong), ("old_weights_prefix", old & ~wrong)):
            if found.any():
                i = found.argmax()
                detail = {
                    "rows": int(found.sum()),
                    "cached": len(keys),
                    "weights": [int(rows["weights"][i]), step.weights],
                }
                place = self._tables.reqs[seat], int(positions[i]), step.step
                yield Event(kind, *place, [], int(slots[i]), *self._writer_of(slots[i]), detail)

    def audit(self, rows: Rows, hashes: Words, step: int, tally: Tally) -> list[Event]:
        """Compares rows as they were after step `step` with the books, and then believes them."""
        if not (real := self._tables.are_live(self._group, rows)).all():
            rows, hashes = Rows(*(column[real] for column in rows)), hashes[real]
        known = self._slots["seen"][rows.slots] > 0
        differs = hashes != self._hashes[rows.slots]
        events = []
        if differs.any() or not known.all():
            changed = np.flatnonzero(known & differs.any(1))
            by_seat = (changed[rows.seats[changed] == seat] for seat in np.unique(rows.seats[changed]))
            events = [self._changed(rows, hashes, differs, some, step) for some in by_seat]
            self._slots["key"][rows.slots[~known]] = 0
            self._slots["pos"][rows.slots[~known]] = rows.positions[~known]
            self._hashes[rows.slots] = hashes
        self._slots["seen"][rows.slots] = step
        tally.audited += (compared := int(np.count_nonzero(known)))
        tally.adopted += len(known) - compared
        return events

    def _writer_of(self, slot: int) -> tuple[str | None, int]:
        return self._writers[slot // self._page], int(self._slots["pos"][slot])

    def _holder_of(self, block: int, besides: tuple[int, int] = (-1, -1)) -> tuple[str | None, int | None]:
        """A live request that holds the block, and the block's first position in it."""
        tables = self._tables
        for req, seat in tables.seats.items():
            for column in np.flatnonzero(tables.held(self._group, seat) == block) + tables.firsts[self._group][seat]:
                if (seat, column) != besides:
                    return req, int(column) * self._page
        return None, None

    def _shared(self, seat: int, column: int, step: int) -> Event:
        block, req = int(self._tables.blocks[self._group][seat, column]), self._tables.reqs[seat]
        holder, pos = self._holder_of(block, (seat, column))
        place = req, column * self._page, step
        return Event("slot_shared", *place, [], block * self._page, holder, pos, {"block": block})

    def _misplaced(self, step: Step, seats: Ints, slots: Ints, expected: Ints, tokens: Ints) -> Iterator[Event]:
        # A slot that suits the request's counter is right, and its position is what is wrong.
        counted = (step.device_computed - step.starts)[step.owners[tokens]] + tokens
        tokens = tokens[
            (slots[tokens] != self._tables.slots(self._group, seats[tokens], counted)) | (slots[tokens] < 0)
        ]
        for _, first, count in zip(*np.unique(seats[tokens], return_index=True, return_counts=True), strict=True):
            token = tokens[first]
            slot = int(slots[token])
            holder, pos = self._holder_of(slot // self._page) if slot >= self._page else (None, None)
            detail = {"expected": int(expected[token]), "rows": int(count)}
            place = step.req_of(token), int(step.positions[token]), step.step
            yield Event("bad_slot", *place, [], slot, holder, None if pos is None else pos + slot % self._page, detail)

    def _changed(self, rows: Rows, hashes: Words, differs: Any, changed: Ints, step: int) -> Event:
        """For the earliest of one request's changed rows."""
        i = changed[rows.positions[changed].argmin()]
        slot, places = int(rows.slots[i]), np.flatnonzero(differs[i])
        column, now = self._columns[places[0]], hashes[i, places[0]]
        zeros = mix(np.zeros(column.width, np.uint64), np.arange(column.width) + column.first).sum(keepdims=True)
        detail = {
            "rows": len(changed),
            "writer": self._writer_of(slot)[0],
            "zeroed": bool(zeros.view(np.int32)[0] == now),
        }
        same = np.flatnonzero((self._hashes[:, places[0]] == now) & (self._slots["seen"] > 0))
        twin: tuple[str | None, int | None] = (
            self._writer_of(same[0]) if len(same) and not detail["zeroed"] else (None, None)
        )
        since = min(int(self._slots["seen"][rows.slots[changed]].max()) + 1, step)
        names = [self._columns[place].checkpoint for place in places]
        return Event(
            "kv_changed", self._tables.reqs[rows.seats[i]], int(rows.positions[i]), since, names, slot, *twin, detail
        )
