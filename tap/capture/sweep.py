"""Chooses which old rows of one cache group to re-check. A block that many requests share is read once."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.types import Ints
from tapreport.tap.messages.block_tables import BlockTables

_PLANNED_STEPS = 16


class Sweep:
    def __init__(self, tables: BlockTables, group: int, step_rows: int, final_rows: int) -> None:
        """The last two arguments are the most rows in a step, and in a final audit."""
        self._tables, self._group, self._step_rows, self._final_rows = tables, group, step_rows, final_rows
        self._block_size = tables.specs[group].block_size
        self._planned: deque[Ints] = deque()  # the ledger passes over rows that are freed meanwhile
        self._postponed: Ints = np.zeros(0, np.int64)
        self._live_rows = self._next_slot = 0

    def next_rows(self, only: Ints | None = None) -> tuple[Ints, int]:
        """The slots for one step, which go on from the last step's, and how many live rows that leaves out.

        With `only`, rows that none of those request indices holds wait for a later step.
        """
        if not self._planned:
            self._plan()
        slots = self._planned.popleft()
        if only is not None and (len(self._postponed) or len(only) < len(self._tables.req_id_to_index)):
            slots = self._held_by(only, slots)
        return slots, max(self._live_rows - len(slots), 0)

    def before_free(self, slid: list[NDArray[Any]], leaving: list[int], blind: bool) -> tuple[Ints, int]:
        """The slots for a final audit, and how many rows are freed without one.

        `slid` are blocks that have left a window, and `leaving` the requests that end. If there is room within a
        step's budget, blocks that other requests go on holding are read too.
        """
        tables, holders = self._tables, self._tables.holders[self._group]
        held = [tables.held(self._group, req_index) for req_index in leaving]
        blocks = np.concatenate([*held, *slid], dtype=np.int64)
        let_go: NDArray[Any] = np.arange(len(blocks)) < sum(map(len, held))  # the others are no longer counted as held
        if len(held) + len(slid) > 1:
            blocks, places = np.unique(blocks, return_inverse=True)
            let_go = np.bincount(places, let_go, len(blocks))
        is_freed, filled = holders[blocks] <= let_go, tables.filled(self._group, blocks)
        freed = int(filled @ is_freed)
        if blind:
            return blocks[:0], freed
        if not is_freed.all():
            order = np.argsort(~is_freed, kind="stable")
            blocks, filled = blocks[order], filled[order]
        most = min(max(freed, self._step_rows), self._final_rows)
        return self._slots(blocks, filled, most), max(freed - most, 0)

    def _held_by(self, req_indices: Ints, slots: Ints) -> Ints:
        """Postponed rows go first, or a request that is in every other step could miss each of its turns."""
        tables, group = self._tables, self._group
        slots = np.concatenate([self._postponed, slots[~np.isin(slots, self._postponed)]])
        slots = slots[tables.holders[group][slots // self._block_size] > 0]
        blocks, places = np.unique(slots // self._block_size, return_inverse=True)
        owners = tables.owners[group][blocks]
        is_held = np.isin(owners, req_indices)
        shared = np.flatnonzero(~is_held & ((tables.holders[group][blocks] > 1) | (owners < 0)))
        rows, columns = req_indices[:, None], tables.columns[group][blocks[shared]]
        inside = (columns >= tables.firsts[group][rows]) & (columns < tables.num_blocks[group][rows])
        is_held[shared] = (inside & (tables.blocks[group][rows, columns] == blocks[shared])).any(0)
        now = is_held[places]
        now[np.flatnonzero(now)[self._step_rows :]] = False
        self._postponed = slots[~now][-_PLANNED_STEPS * self._step_rows :]
        return np.asarray(slots[now])

    def _plan(self) -> None:
        self._live_rows = self._tables.live_rows(self._group)
        each = min(self._live_rows, self._step_rows)
        steps = min(self._live_rows // each, _PLANNED_STEPS) if each else 1
        slots = self._following(steps * each)
        self._planned.extend(slots[nth * each :][:each] for nth in range(steps))
        self._next_slot = int(slots[-1]) + 1 if len(slots) else 0

    def _following(self, count: int) -> Ints:
        """So many live slots in the order of their numbers, around the end of the cache if need be."""
        holders, size = self._tables.holders[self._group][:-1], self._block_size
        first, done = divmod(self._next_slot, size)
        live = np.flatnonzero(holders > 0)
        at = int(live.searchsorted(first))
        # Each request may have a block that is not full. More of them only shorten this plan.
        blocks = np.concatenate([live[at:], live[:at]])[: count // size + 2 + len(self._tables.reqs)]
        slots = self._slots(blocks, self._tables.filled(self._group, blocks), count + done)
        behind = (slots[:done] >= first * size) & (slots[:done] < self._next_slot)
        return np.roll(slots, -int(np.count_nonzero(behind)))[:count]

    def _slots(self, blocks: Ints, filled: Ints, most: int) -> Ints:
        """The first `most` of the blocks' computed rows."""
        ends = filled.cumsum()
        used = int(ends.searchsorted(most)) + 1
        slots: Ints = (blocks * self._block_size - ends + filled)[:used].repeat(filled[:used])[:most]
        slots += np.arange(len(slots))
        return slots
