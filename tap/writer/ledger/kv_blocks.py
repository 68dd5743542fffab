"""The ledger of one KV cache group: for each slot, 21 bytes and a 4-byte hash for each layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.audit import AuditCounts, Event
from tapreport.tap.format.hashing import mix
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Flags, Floats, Hashes, Ints
from tapreport.tap.messages.audit import HashColumn
from tapreport.tap.messages.block_tables import BlockTables, CacheRows

Words = NDArray[np.int32]
# `seen` is 0 if nothing is known.
_SLOT = np.dtype([("key", "<u8"), ("pos", "<i4"), ("seen", "<u4"), ("weights", "<u4"), ("damaged", "?")])


class KVBlockLedger:
    def __init__(
        self, group: int, tables: BlockTables, columns: list[HashColumn], loads_blocks: bool, holders: Words
    ) -> None:
        """`holders` counts each block's live requests. Groups that share a pool share it."""
        self._group, self._tables, self._columns, self._loads_blocks = group, tables, columns, loads_blocks
        self._spec = spec = tables.specs[group]
        self._block_size, blocks = spec.block_size, spec.num_blocks
        self._hashes = np.zeros((blocks * self._block_size, len(columns)), np.int32)
        self._slots = np.zeros(blocks * self._block_size, _SLOT)
        self._writers = np.full(blocks, None, object)  # the last request that wrote to each block
        self._damage: dict[int, Event] = {}  # by block: the last change that was found in it
        self._holders = holders
        self._null_is_finite = True

    def release(self, blocks: Ints) -> None:
        np.subtract.at(self._holders, blocks, 1)

    def assign(self, req_index: int, first: int, end: int, cached: int, step: int) -> Iterator[Event]:
        """A request was given columns `first` to `end` to write in, from position `cached` on."""
        blocks = self._tables.blocks[self._group][req_index, first:end]
        busy = (self._holders[blocks] > 0) & self._spec.is_real(blocks)
        np.add.at(self._holders, blocks, 1)
        if (shared := np.flatnonzero((self._holders[blocks] > 1) & self._spec.is_real(blocks))).size:
            yield self._shared(req_index, first + int(shared[-1]), step)
        slots = (blocks[~busy, None].astype(np.int64) * self._block_size + np.arange(self._block_size)).ravel()
        kept = max(cached - first * self._block_size, 0) if not (self._loads_blocks or busy[:1].any()) else 0
        self._slots["seen"][slots[kept:]] = 0

    def share(self, blocks: Ints) -> None:
        """A request was given blocks that it will only read."""
        if self._loads_blocks:
            self._slots["seen"].reshape(-1, self._block_size)[blocks[self._holders[blocks] == 0]] = 0
        np.add.at(self._holders, blocks, 1)

    def copy(self, source: int, target: int) -> None:
        size = self._block_size
        for table in (self._hashes, self._slots):
            table[target * size :][:size] = table[source * size :][:size]
        self._writers[target] = self._writers[source]
        if source in self._damage:
            self._damage[target] = self._damage[source]

    def were_written(self, slots: Ints, positions: Ints) -> Flags:
        """Whether each slot holds, as far as is known, what a step of this run wrote there for that position."""
        rows = self._slots[slots]
        return np.asarray((slots >= 0) & (rows["seen"] > 0) & (rows["key"] != 0) & (rows["pos"] == positions))

    def hashes_of(self, slots: Ints) -> Words:
        return self._hashes[slots]

    def write(
        self, step: Step, req_indices: Ints, slots: Ints, keys: Hashes, hashes: Words, counts: AuditCounts
    ) -> Iterator[Event]:
        """Stores a step's rows. `req_indices` has an entry for each token."""
        expected = self._tables.slots(self._group, req_indices, step.positions)
        if (wrong := (slots != expected) | (slots < 0)).any():
            yield from self._misplaced(step, req_indices, slots, expected, np.flatnonzero(wrong))
        counts.slots += len(slots)
        real = np.flatnonzero(self._spec.is_real(slots // self._block_size) & (slots < len(self._slots)))
        rows = np.zeros(len(real), _SLOT)
        rows["key"] = keys[real]
        rows["pos"] = step.positions[real]
        rows["seen"] = step.step
        rows["weights"] = step.weight_version
        self._slots[slots[real]], self._hashes[slots[real]] = rows, hashes[real]
        self._writers[slots[real] // self._block_size] = np.array(step.reqs, object)[step.token_to_req[real]]
        counts.written += len(real)

    def check_hit(self, req_index: int, keys: Hashes, step: Step, counts: AuditCounts) -> Iterator[Event]:
        """`keys` are those of the positions that the request did not compute."""
        positions = np.arange(self._tables.firsts[self._group][req_index] * self._block_size, len(keys))
        slots = self._tables.slots(self._group, np.full_like(positions, req_index), positions)
        positions, slots = positions[slots >= 0], slots[slots >= 0]
        rows = self._slots[slots]
        known = (rows["seen"] > 0) & (rows["key"] != 0) & (keys[positions] != 0)
        counts.hits += int(known.sum())
        counts.foreign += int((~known).sum())
        wrong, old = known & (rows["key"] != keys[positions]), known & (rows["weights"] != step.weight_version)
        for kind, found in (("wrong_prefix", wrong), ("old_weights_prefix", old & ~wrong)):
            if found.any():
                i = found.argmax()
                detail = {
                    "rows": int(found.sum()),
                    "cached": len(keys),
                    "weights": [int(rows["weights"][i]), step.weight_version],
                }
                place = self._tables.reqs[req_index], int(positions[i]), step.step
                yield Event(kind, *place, [], int(slots[i]), *self._writer_of(slots[i]), detail)
        if len(damaged := slots[rows["damaged"] & (rows["seen"] > 0)]):
            req, found_before = self._tables.reqs[req_index], self._damage[int(damaged[0]) // self._block_size]
            yield replace(found_before, req=req, detail=found_before.detail | {"victims": [req]})

    def check_null_block(self, first_slot: int, sums: Floats, step: int, counts: AuditCounts) -> Iterator[Event]:
        """`sums` are [rows, layers]."""
        counts.null_rows += len(sums)
        if self._null_is_finite and (bad := ~np.isfinite(sums)).any():
            self._null_is_finite, places = False, np.flatnonzero(bad.any(0))
            names, row = [self._columns[place].checkpoint for place in places], int(bad[:, places[0]].argmax())
            since = max(step + 1 - -(-self._block_size // len(sums)), 1)
            yield Event("nonfinite", "", row, since, names, first_slot + row, detail={"null_block": True})

    def audit(self, rows: CacheRows, hashes: Words, step: int, counts: AuditCounts) -> list[Event]:
        """Compares rows as they were after step `step` with their stored hashes, and then stores the new ones."""
        if not (real := self._tables.are_live(self._group, rows)).all():
            rows, hashes = CacheRows(*(column[real] for column in rows)), hashes[real]
        known = self._slots["seen"][rows.slots] > 0
        differs = hashes != self._hashes[rows.slots]
        events = []
        if differs.any() or not known.all():
            changed = np.flatnonzero(known & differs.any(1))
            by_request = (
                changed[rows.req_indices[changed] == req_index] for req_index in np.unique(rows.req_indices[changed])
            )
            events = [self._changed(rows, hashes, differs, some, step) for some in by_request]
            self._slots["damaged"][rows.slots[changed]] = True
            self._slots["damaged"][rows.slots[~known]] = False
            self._slots["key"][rows.slots[~known]] = 0
            self._slots["pos"][rows.slots[~known]] = rows.positions[~known]
            self._hashes[rows.slots] = hashes
        self._slots["seen"][rows.slots] = step
        counts.audited += (compared := int(np.count_nonzero(known)))
        counts.adopted += len(known) - compared
        return events

    def _writer_of(self, slot: int) -> tuple[str | None, int]:
        return self._writers[slot // self._block_size], int(self._slots["pos"][slot])

    def _readers_of(self, slots: Ints, positions: Ints) -> list[str]:
        """The live requests that have one of these rows in their context."""
        tables = self._tables
        if (self._holders[slots // self._block_size] < 2).all():
            return []
        firsts = np.unique(slots // self._block_size, return_index=True)[1]
        slots, positions = slots[firsts], positions[firsts]
        req_indices = np.array(list(tables.req_id_to_index.values()))
        live = tables.are_live(self._group, CacheRows(req_indices[:, None], positions, slots))
        return [tables.reqs[req_index] for req_index in req_indices[live.any(1)]]

    def _holder_of(self, block: int, besides: tuple[int, int] = (-1, -1)) -> tuple[str | None, int | None]:
        """A live request that holds the block, and the block's first position in it."""
        tables = self._tables
        for req, req_index in tables.req_id_to_index.items():
            first = tables.firsts[self._group][req_index]
            for column in np.flatnonzero(tables.held(self._group, req_index) == block) + first:
                if (req_index, column) != besides:
                    return req, int(column) * self._block_size
        return None, None

    def _shared(self, req_index: int, column: int, step: int) -> Event:
        block, req = int(self._tables.blocks[self._group][req_index, column]), self._tables.reqs[req_index]
        holder, pos = self._holder_of(block, (req_index, column))
        place = req, column * self._block_size, step
        return Event("slot_shared", *place, [], block * self._block_size, holder, pos, {"block": block})

    def _misplaced(self, step: Step, req_indices: Ints, slots: Ints, expected: Ints, tokens: Ints) -> Iterator[Event]:
        # A slot that suits the request's counter is right, and its position is what is wrong.
        counted = (step.device_computed - step.query_start_loc)[step.token_to_req[tokens]] + tokens
        by_counter = self._tables.slots(self._group, req_indices[tokens], counted)
        tokens = tokens[(slots[tokens] != by_counter) | (slots[tokens] < 0)]
        for _, first, count in zip(*np.unique(req_indices[tokens], return_index=True, return_counts=True), strict=True):
            token = tokens[first]
            slot = int(slots[token])
            block, offset = divmod(slot, self._block_size)
            holder, pos = self._holder_of(block) if self._spec.is_real(block) else (None, None)
            detail: dict[str, Any] = {"expected": int(expected[token]), "rows": int(count)}
            if holder and pos is not None:
                readers = self._readers_of(np.array([slot]), np.array([pos + offset]))
                detail["victims"] = list(dict.fromkeys([step.req_of(token), holder, *readers]))
            place = step.req_of(token), int(step.positions[token]), step.step
            yield Event("bad_slot", *place, [], slot, holder, None if pos is None else pos + offset, detail)

    def _changed(self, rows: CacheRows, hashes: Words, differs: Any, changed: Ints, step: int) -> Event:
        """For the earliest of one request's changed rows."""
        i = changed[rows.positions[changed].argmin()]
        slot, places = int(rows.slots[i]), np.flatnonzero(differs[i])
        column, now = self._columns[places[0]], hashes[i, places[0]]
        zeros = mix(np.zeros(column.width, np.uint64), np.arange(column.width) + column.first).sum(keepdims=True)
        detail: dict[str, Any] = {
            "rows": len(changed),
            "writer": self._writer_of(slot)[0],
            "zeroed": bool(zeros.view(np.int32)[0] == now),
        }
        same = np.flatnonzero((self._hashes[:, places[0]] == now) & (self._slots["seen"] > 0))
        source: tuple[str | None, int | None] = (
            self._writer_of(same[0]) if len(same) and not detail["zeroed"] else (None, None)
        )
        since = min(int(self._slots["seen"][rows.slots[changed]].max()) + 1, step)
        names = [self._columns[place].checkpoint for place in places]
        req, pos = self._tables.reqs[rows.req_indices[i]], int(rows.positions[i])
        detail["victims"] = list(dict.fromkeys([req, *self._readers_of(rows.slots[changed], rows.positions[changed])]))
        event = Event("kv_changed", req, pos, since, names, slot, *source, detail)
        self._damage.update(dict.fromkeys((rows.slots[changed] // self._block_size).tolist(), event))
        return event
