"""The ledger of one KV cache group: for each slot, 21 bytes and a 4-byte hash for each layer."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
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
_MOST_ENDED = 4096  # requests that are remembered after they end, if others still hold some of their blocks
# The search for a changed row's source reads a hash of every slot, so only so many run in so many steps.
_SEARCHES, _SEARCH_STEPS = 4, 64


class KVBlockLedger:
    def __init__(
        self,
        group: int,
        tables: BlockTables,
        columns: list[HashColumn],
        loads_blocks: bool,
        holders: Words,
        hashes: Words,
        reported: Mapping[str, set[str]],
    ) -> None:
        """`holders` counts each block's live requests, in all groups of one pool. `reported` has kinds by request."""
        self._group, self._tables, self._columns, self._loads_blocks = group, tables, columns, loads_blocks
        self._spec = spec = tables.specs[group]
        self._block_size, blocks = spec.block_size, spec.num_blocks
        self._hashes = hashes  # [slots, layers]
        # For each slot: its row's prefix key, position and weight version, the last step that wrote or re-checked it,
        # or 0 if nothing is known, and whether it was found changed.
        self._keys, self._positions = np.zeros(len(self._hashes), np.uint64), np.zeros(len(self._hashes), np.int32)
        self._weights, self._seen = (np.zeros(len(self._hashes), np.uint32) for _ in range(2))
        self._damaged = np.zeros(len(self._hashes), bool)
        self._writers = np.full(blocks, None, object)  # the last request that wrote to each block
        self._damage: dict[int, Event] = {}  # by block: the last change that was found in it
        self._holders, self._reported = holders, reported
        self._ended: deque[tuple[int, str, int, Words]] = deque(maxlen=_MOST_ENDED)  # last step, id, column, blocks
        self._searches: deque[int] = deque(maxlen=_SEARCHES)  # their steps
        self._null_is_finite = True
        self._batch: tuple[list[str], NDArray[Any]] = [], np.zeros(0, object)

    def release(self, blocks: Ints) -> None:
        np.subtract.at(self._holders, blocks, np.int32(1))

    def end_request(self, req_index: int, last_step: int) -> None:
        tables = self._tables
        self.release(blocks := tables.held(self._group, req_index))
        if (shared := np.flatnonzero(self._holders[blocks] * self._spec.is_real(blocks))).size:
            first = int(tables.firsts[self._group][req_index])
            self._ended.append((last_step, tables.reqs[req_index], first, blocks[: shared[-1] + 1].astype(np.int32)))

    def assign(self, req_index: int, first: int, end: int, cached: int, step: int) -> Iterator[Event]:
        """A request was given columns `first` to `end` to write in, from position `cached` on."""
        blocks = self._tables.blocks[self._group][req_index, first:end]
        busy = (self._holders[blocks] > 0) & self._spec.is_real(blocks)
        np.add.at(self._holders, blocks, np.int32(1))
        if (shared := np.flatnonzero((self._holders[blocks] > 1) & self._spec.is_real(blocks))).size:
            yield self._shared(req_index, first + int(shared[-1]), step)
        slots = (blocks[~busy, None].astype(np.int64) * self._block_size + np.arange(self._block_size)).ravel()
        kept = max(cached - first * self._block_size, 0) if not (self._loads_blocks or busy[:1].any()) else 0
        self._seen[slots[kept:]] = 0

    def assign_unheld(self, blocks: list[int]) -> bool:
        """`assign` for whole blocks of any requests, if it has nothing to report. Otherwise it does nothing."""
        ids = np.array(blocks, np.int64)
        if len(set(blocks)) < len(blocks) or self._holders[ids].any() or not self._spec.is_real(ids).all():
            return False
        self._holders[ids], self._seen.reshape(-1, self._block_size)[ids] = 1, 0
        return True

    def share(self, blocks: Ints) -> None:
        """A request was given blocks that it will only read."""
        if self._loads_blocks:
            self._seen.reshape(-1, self._block_size)[blocks[self._holders[blocks] == 0]] = 0
        np.add.at(self._holders, blocks, np.int32(1))

    def copy(self, source: int, target: int) -> None:
        size = self._block_size
        for table in (self._hashes, self._keys, self._positions, self._weights, self._seen, self._damaged):
            table[target * size :][:size] = table[source * size :][:size]
        self._writers[target] = self._writers[source]
        if source in self._damage:
            self._damage[target] = self._damage[source]

    def were_written(self, slots: Ints, positions: Ints) -> Flags:
        """Whether each slot holds, as far as is known, what a step of this run wrote there for that position."""
        known = (slots >= 0) & (self._seen[slots] > 0) & (self._keys[slots] != 0)
        return np.asarray(known & (self._positions[slots] == positions))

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
        positions, owners, blocks = step.positions, step.token_to_req, slots // self._block_size
        if not (real := self._spec.is_real(blocks) & (slots < len(self._seen))).all():
            slots, blocks, keys, hashes, positions, owners = (
                x[real] for x in (slots, blocks, keys, hashes, positions, owners)
            )
        self._keys[slots], self._positions[slots], self._weights[slots] = keys, positions, step.weight_version
        self._seen[slots], self._damaged[slots] = step.step, False
        _whole_rows(self._hashes)[slots] = _whole_rows(hashes)
        if self._batch[0] is not step.reqs:
            self._batch = step.reqs, np.array(step.reqs, object)
        self._writers[blocks] = self._batch[1][owners]
        counts.written += len(slots)

    def check_hit(self, req_index: int, keys: Hashes, step: Step, counts: AuditCounts) -> Iterator[Event]:
        """`keys` are those of the positions that the request did not compute."""
        positions = np.arange(self._tables.firsts[self._group][req_index] * self._block_size, len(keys))
        slots = self._tables.slots(self._group, np.full_like(positions, req_index), positions)
        positions, slots = positions[slots >= 0], slots[slots >= 0]
        seen, stored, weights = self._seen[slots] > 0, self._keys[slots], self._weights[slots]
        known = seen & (stored != 0) & (keys[positions] != 0)
        counts.hits += int(known.sum())
        counts.foreign += int((~known).sum())
        wrong, old = known & (stored != keys[positions]), known & (weights != step.weight_version)
        for kind, found in (("wrong_prefix", wrong), ("old_weights_prefix", old & ~wrong)):
            if found.any():
                i = found.argmax()
                detail = {
                    "rows": int(found.sum()),
                    "cached": len(keys),
                    "weights": [int(weights[i]), step.weight_version],
                }
                place = self._tables.reqs[req_index], int(positions[i]), step.step
                yield Event(kind, *place, [], int(slots[i]), *self._writer_of(slots[i]), detail)
        if len(damaged := slots[self._damaged[slots] & seen]):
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

    def audit(self, slots: Ints, hashes: Words, step: int, counts: AuditCounts) -> list[Event]:
        """Compares rows as they were after step `step` with their stored hashes, and then stores the new ones."""
        tables, group = self._tables, self._group
        blocks, offsets = np.divmod(slots, self._block_size)
        if not (live := (tables.holders[group][blocks] > 0) & (offsets < tables.filled(group, blocks))).all():
            slots, blocks, offsets, hashes = slots[live], blocks[live], offsets[live], hashes[live]
        known = self._seen[slots] > 0
        differs = hashes != self._hashes.take(slots, 0)
        events = []
        if differs.any() or not known.all():
            positions = tables.columns[group][blocks].astype(np.int64) * self._block_size + offsets
            changed = np.flatnonzero(known & differs.any(1))
            owners = tables.owners[group][blocks].astype(np.int64)
            for block in np.unique(blocks[changed[owners[changed] < 0]]).tolist():
                owners[blocks == block] = self._holder_of(block)[0]
            rows = CacheRows(owners, positions, slots)
            by_request = (changed[owners[changed] == req_index] for req_index in np.unique(owners[changed]))
            events = [self._changed(rows, hashes, differs, some, step) for some in by_request]
            self._damaged[slots[changed]] = True
            self._damaged[slots[~known]] = False
            self._keys[slots[~known]] = 0
            self._positions[slots[~known]] = positions[~known]
            self._hashes[slots] = hashes
        self._seen[slots] = step
        counts.audited += (compared := int(np.count_nonzero(known)))
        counts.adopted += len(known) - compared
        return events

    def _writer_of(self, slot: int) -> tuple[str | None, int]:
        return self._writers[slot // self._block_size], int(self._positions[slot])

    def _readers_of(self, blocks: Ints) -> list[str]:
        """The live requests that share one of these blocks."""
        shared = np.unique(blocks[self._tables.holders[self._group][blocks] > 1]).tolist()
        req_indices = {int(each) for block in shared for each in self._tables.holders_of(self._group, block)}
        return (
            [req for req, req_index in self._tables.req_id_to_index.items() if req_index in req_indices]
            if shared
            else []
        )

    def _ended_readers_of(self, block: int, since: int) -> list[str]:
        column = int(self._tables.columns[self._group][block])
        recent = takewhile(lambda ended: ended[0] >= since, reversed(self._ended))
        return [
            req for _, req, first, held in recent if 0 <= column - first < len(held) and held[column - first] == block
        ]

    def _holder_of(self, block: int, besides: tuple[int, int] = (-1, -1)) -> tuple[int, int]:
        """The index of a live request that holds the block, and its column there. Both are -1 if there is none."""
        tables, group = self._tables, self._group
        if not 0 <= block < self._spec.num_blocks or not tables.holders[group][block]:
            return -1, -1
        if (last := (int(tables.owners[group][block]), int(tables.columns[group][block])))[0] >= 0 and last != besides:
            return last
        columns = np.arange(tables.widest(group))
        inside = (columns >= tables.firsts[group][:, None]) & (columns < tables.num_blocks[group][:, None])
        places = np.argwhere(inside & (tables.blocks[group][:, : len(columns)] == block)).tolist()
        return next(((row, column) for row, column in places if (row, column) != besides), (-1, -1))

    def _place(self, req_index: int, column: int, offset: int = 0) -> tuple[str | None, int | None]:
        return (self._tables.reqs[req_index], column * self._block_size + offset) if req_index >= 0 else (None, None)

    def _shared(self, req_index: int, column: int, step: int) -> Event:
        block, req = int(self._tables.blocks[self._group][req_index, column]), self._tables.reqs[req_index]
        place, other = (req, column * self._block_size, step), self._place(*self._holder_of(block, (req_index, column)))
        return Event("slot_shared", *place, [], block * self._block_size, *other, {"block": block})

    def _misplaced(self, step: Step, req_indices: Ints, slots: Ints, expected: Ints, tokens: Ints) -> Iterator[Event]:
        # A slot that suits the request's counter is right, and its position is what is wrong.
        counted = (step.device_computed - step.query_start_loc)[step.token_to_req[tokens]] + tokens
        by_counter = self._tables.slots(self._group, req_indices[tokens], counted)
        tokens = tokens[(slots[tokens] != by_counter) | (slots[tokens] < 0)]
        _, firsts, counts = np.unique(req_indices[tokens], return_index=True, return_counts=True)
        for token, slot, count in zip(
            *(each.tolist() for each in (tokens[firsts], slots[tokens[firsts]], counts)), strict=True
        ):
            req, (block, offset) = step.req_of(token), divmod(slot, self._block_size)
            holder, pos = self._place(*self._holder_of(block), offset) if self._spec.is_real(block) else (None, None)
            victims = [req, holder] if holder else [req]
            if holder and self._holders[block] > 1:
                victims += self._readers_of(np.array([block]))
            if all("bad_slot" in self._reported.get(each, ()) for each in victims):
                continue
            detail: dict[str, Any] = {"expected": int(expected[token]), "rows": count}
            detail |= {"victims": list(dict.fromkeys(victims))} if holder else {}
            yield Event("bad_slot", req, int(step.positions[token]), step.step, [], slot, holder, pos, detail)

    def _changed(self, rows: CacheRows, hashes: Words, differs: Any, changed: Ints, step: int) -> Event:
        """For the earliest of one request's changed rows."""
        i = changed[rows.positions[changed].argmin()]
        slot, places = int(rows.slots[i]), np.flatnonzero(differs[i])
        column, now = self._columns[places[0]], hashes[i, places[0]]
        zeroed = _hash_of_zeros(column) == now
        detail: dict[str, Any] = {"rows": len(changed), "writer": self._writer_of(slot)[0], "zeroed": bool(zeroed)}
        source = (None, None) if zeroed else self._source_of(now, int(places[0]), step)
        since = min(int(self._seen[rows.slots[changed]].max()) + 1, step)
        names = [self._columns[place].checkpoint for place in places]
        req, pos = self._tables.reqs[rows.req_indices[i]], int(rows.positions[i])
        blocks = rows.slots[changed] // self._block_size
        detail["victims"] = list(dict.fromkeys([req, *self._readers_of(blocks)]))
        if ended := self._ended_readers_of(slot // self._block_size, since):
            detail["ended_readers"] = ended
        event = Event("kv_changed", req, pos, since, names, slot, *source, detail)
        self._damage.update(dict.fromkeys(blocks.tolist(), event))
        return event

    def _source_of(self, row_hash: int, column: int, step: int) -> tuple[str | None, int | None]:
        """The writer and the position of a row with that hash."""
        if len(self._searches) == _SEARCHES and step - self._searches[0] < _SEARCH_STEPS:
            return None, None
        self._searches.append(step)
        same = np.flatnonzero((self._hashes[:, column] == row_hash) & (self._seen > 0))
        return self._writer_of(same[0]) if len(same) else (None, None)


def _whole_rows(hashes: Words) -> NDArray[Any]:
    """One element for each row, which numpy then copies at once."""
    return hashes.view(f"V{hashes.shape[1] * hashes.itemsize}")[:, 0]


@cache
def _hash_of_zeros(column: HashColumn) -> int:
    terms = mix(np.zeros(column.width, np.uint64), np.arange(column.width) + column.first)
    return int(terms.sum(keepdims=True).view(np.int32)[0])
