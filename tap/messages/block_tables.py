"""Which blocks each live request holds, as the scheduler has said. No number here comes from the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field

from tapreport.tap.format.types import Ints

Blocks = Sequence[Sequence[int]]  # for each cache group
_ONE = np.int32(1)  # with the array's own type, `add.at` is many times faster


@dataclass(frozen=True)
class CacheGroupSpec:
    """How a cache group's blocks are allocated."""

    block_size: int
    num_blocks: int
    max_blocks_per_req: int
    sliding_window_reach: int = 0  # with a sliding window, how many earlier tokens stay readable
    kernel_blocks_per_block: int = 1  # the device's table has this many entries for each block
    recurrent: bool = False
    moves: bool = False  # a recurrent state lives in its last token's block, and not in the first
    null_block: int | None = 0  # a placeholder in block tables, which belongs to no request

    def is_real(self, blocks: Any) -> Any:
        """Whether each block id names a block that a request can own."""
        return blocks >= 0 if self.null_block is None else (blocks >= 0) & (blocks != self.null_block)


class RequestBlocks(NamedTuple):
    req_index: int
    req: str
    cached: int
    blocks: Blocks


class BlockTableUpdates(Struct, omit_defaults=True):
    """What the scheduler did since the last step, in the order in which it applies."""

    released: list[int] = field(default_factory=list)  # request indices
    admitted: list[RequestBlocks] = field(default_factory=list)
    appended: list[tuple[int, Blocks]] = field(default_factory=list)
    copied: list[tuple[int, int]] = field(default_factory=list)  # blocks: from, to


class CacheRows(NamedTuple):
    """Some live rows of one group."""

    req_indices: Ints
    positions: Ints
    slots: Ints


class BlockTables:
    def __init__(self, specs: dict[int, CacheGroupSpec], max_num_reqs: int) -> None:
        self.specs = specs
        self.reqs = [""] * max_num_reqs
        self.req_id_to_index: dict[str, int] = {}
        self.ends = np.zeros(max_num_reqs, np.int64)  # tokens fed so far; with drafts, an upper bound
        self.blocks = {
            group: np.zeros((max_num_reqs, spec.max_blocks_per_req), np.int32) for group, spec in specs.items()
        }
        self.num_blocks = {group: np.zeros(max_num_reqs, np.int64) for group in specs}
        self.firsts = {
            group: np.zeros(max_num_reqs, np.int64) for group in specs
        }  # earlier columns have left the sliding window
        self.slides = any(spec.sliding_window_reach for spec in specs.values())
        self._widest: dict[int, int] = {}
        # For each block, with a last entry for the id -1: how many live requests hold it, the request index of the
        # last one to get it, or -1 once that has let it go, and its column in their tables.
        self.holders, self.owners, self.columns = (
            {group: np.zeros(spec.num_blocks + 1, np.int32) for group, spec in specs.items()} for _ in range(3)
        )
        arrays = self.blocks, self.num_blocks, self.holders, self.owners, self.columns
        self._scalars: dict[int, list[Any]] = {group: [each[group].data for each in arrays] for group in specs}

    def release(self, req_index: int) -> None:
        del self.req_id_to_index[self.reqs[req_index]]
        self._widest.clear()
        self.reqs[req_index], self.ends[req_index] = "", 0
        for group in self.specs:
            self._let_go(group, req_index, self.held(group, req_index))
            self.num_blocks[group][req_index] = self.firsts[group][req_index] = 0

    def add_request(self, held: RequestBlocks) -> None:
        req_index = self.req_id_to_index[held.req] = held.req_index
        self.reqs[req_index], self.ends[req_index] = held.req, held.cached
        self.append_blocks(req_index, held.blocks)
        for group, spec in self.specs.items():
            if spec.sliding_window_reach:
                first = max(held.cached - spec.sliding_window_reach, 0) // spec.block_size
                self._let_go(group, req_index, self.held(group, req_index)[:first])
                self.firsts[group][req_index] = first

    def append_blocks(self, req_index: int, blocks: Blocks) -> None:
        for group, table in self.blocks.items():
            new, first = blocks[group], self.num_blocks[group].item(req_index)
            cells, num_blocks, holders, owners, columns = self._scalars[group]
            end = num_blocks[req_index] = first + len(new)
            if len(new) == 1:  # the usual case, for which arrays are slow
                block = cells[req_index, first] = new[0]
                holders[block] += 1
                owners[block], columns[block] = req_index, first
            else:
                ids = table[req_index, first:end] = np.array(new, np.int64)
                np.add.at(self.holders[group], ids, _ONE)
                self.owners[group][ids], self.columns[group][ids] = req_index, np.arange(first, end)
            if end > self._widest.get(group, end):
                self._widest[group] = end

    def _let_go(self, group: int, req_index: int, blocks: Ints) -> None:
        np.subtract.at(self.holders[group], blocks, _ONE)
        self.owners[group][blocks[self.owners[group][blocks] == req_index]] = -1

    def widest(self, group: int) -> int:
        """The most blocks that any request has been given."""
        if group not in self._widest:
            self._widest[group] = int(self.num_blocks[group].max())
        return self._widest[group]

    def slide(self, group: int) -> list[tuple[int, int, int]]:
        """Drops the columns that have left a sliding window, and lists them: request index, first, end.

        The scheduler never says when it frees them, so this is the earliest that it may.
        """
        spec, firsts = self.specs[group], self.firsts[group]
        if not spec.sliding_window_reach:
            return []
        now = (self.ends - spec.sliding_window_reach) // spec.block_size
        slid = [
            (req_index, int(firsts[req_index]), int(now[req_index]))
            for req_index in np.flatnonzero(now > firsts).tolist()
        ]
        for req_index, first, end in slid:
            self._let_go(group, req_index, self.held(group, req_index)[: end - first])
        np.maximum(firsts, now, out=firsts)
        return slid

    def held(self, group: int, req_index: int) -> Ints:
        return self.blocks[group][req_index, self.firsts[group][req_index] : self.num_blocks[group][req_index]].astype(
            np.int64
        )

    def spans(self, group: int) -> tuple[Ints, Ints]:
        """For each request index, its first live position and how many there are."""
        block_size = self.specs[group].block_size
        starts = self.firsts[group] * block_size
        return starts, np.maximum(np.minimum(self.ends, self.num_blocks[group] * block_size) - starts, 0)

    def slots(self, group: int, req_indices: Ints, positions: Ints) -> Ints:
        """Where the positions belong, or -1 where the table has no block for them."""
        spec = self.specs[group]
        columns, offsets = np.divmod(positions, spec.block_size)
        inside = (columns >= 0) & (columns < self.num_blocks[group][req_indices])
        blocks = self.blocks[group][req_indices, columns * inside].astype(np.int64)
        return np.where(inside & spec.is_real(blocks), blocks * spec.block_size + offsets, -1)

    def filled(self, group: int, blocks: Ints) -> Ints:
        """How many rows of each of these live blocks are computed. A block that outlives its owner was a prefix hit."""
        size, owners = self.specs[group].block_size, self.owners[group][blocks]
        rows = np.minimum(self.ends[owners] - self.columns[group][blocks] * size, size)
        return np.asarray(np.where(owners < 0, size, np.maximum(rows, 0)) * self.specs[group].is_real(blocks))

    def live_rows(self, group: int) -> int:
        """Distinct ones."""
        spec, holders = self.specs[group], self.holders[group][:-1]
        blocks = int(np.count_nonzero(holders)) - (spec.null_block is not None and holders.item(spec.null_block) > 0)
        unfilled = np.maximum(self.num_blocks[group] * spec.block_size - self.ends, 0)
        return max(blocks * spec.block_size - int(unfilled.sum()), 0)

    def holders_of(self, group: int, block: int) -> Ints:
        """Their request indices, as long as they have it in one column."""
        column = self.columns[group][block]
        inside = (column >= self.firsts[group]) & (column < self.num_blocks[group])
        return np.flatnonzero(inside & (self.blocks[group][:, column] == block))

    def snapshot(self) -> BlockTableUpdates:
        """What turns empty tables into these."""
        groups = range(max(self.specs, default=-1) + 1)

        def blocks(req_index: int) -> Blocks:
            return [
                self.blocks[g][req_index, : self.num_blocks[g][req_index]].tolist() if g in self.blocks else ()
                for g in groups
            ]

        return BlockTableUpdates(
            admitted=[RequestBlocks(s, req, int(self.ends[s]), blocks(s)) for req, s in self.req_id_to_index.items()]
        )
