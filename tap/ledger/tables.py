"""Which blocks each live request holds, as the scheduler has said. No number here comes from the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..record import Flags, Ints

Blocks = Sequence[Sequence[int]]  # for each cache group


@dataclass(frozen=True)
class Policy:
    """How a cache group's blocks are handed out. Block 0 belongs to nobody."""

    page: int  # tokens in a block
    blocks: int
    columns: int  # the most blocks that a request can hold
    reach: int = 0  # with a sliding window, how many earlier tokens stay readable
    split: int = 1  # the device's table has this many entries for each block
    recurrent: bool = False
    moves: bool = False  # a recurrent state lives in its last token's block, and not in the first


class Holding(NamedTuple):
    seat: int
    req: str
    cached: int
    blocks: Blocks


@dataclass
class Changes:
    """What the scheduler did since the last step, in the order in which it applies."""

    released: list[int] = field(default_factory=list)  # seats
    admitted: list[Holding] = field(default_factory=list)
    grown: list[tuple[int, Blocks]] = field(default_factory=list)
    copied: list[tuple[int, int]] = field(default_factory=list)  # blocks: from, to


class Rows(NamedTuple):
    """Some live rows of one group."""

    seats: Ints
    positions: Ints
    slots: Ints


class Tables:
    def __init__(self, policies: dict[int, Policy], seats: int) -> None:
        self.policies = policies
        self.reqs = [""] * seats
        self.seats: dict[str, int] = {}
        self.ends = np.zeros(seats, np.int64)  # tokens fed so far; with drafts, an upper bound
        self.blocks = {group: np.zeros((seats, policy.columns), np.int32) for group, policy in policies.items()}
        self.counts = {group: np.zeros(seats, np.int64) for group in policies}
        self.firsts = {group: np.zeros(seats, np.int64) for group in policies}  # earlier columns have been let go
        self.slides = any(policy.reach for policy in policies.values())
        self._widest: dict[int, int] = {}

    def release(self, seat: int) -> None:
        del self.seats[self.reqs[seat]]
        self._widest.clear()
        self.reqs[seat], self.ends[seat] = "", 0
        for group in self.policies:
            self.counts[group][seat] = self.firsts[group][seat] = 0

    def admit(self, holding: Holding) -> None:
        seat = self.seats[holding.req] = holding.seat
        self.reqs[seat], self.ends[seat] = holding.req, holding.cached
        self.grow(seat, holding.blocks)
        for group, policy in self.policies.items():
            self.firsts[group][seat] = max(holding.cached - policy.reach, 0) // policy.page if policy.reach else 0

    def grow(self, seat: int, blocks: Blocks) -> None:
        for group, table in self.blocks.items():
            end = self.counts[group][seat] = self.counts[group].item(seat) + len(blocks[group])
            table[seat, end - len(blocks[group]) : end] = blocks[group]
            self._widest[group] = max(self.widest(group), end)

    def widest(self, group: int) -> int:
        """The most blocks that any request has been given."""
        if group not in self._widest:
            self._widest[group] = int(self.counts[group].max())
        return self._widest[group]

    def slide(self, group: int) -> list[tuple[int, int, int]]:
        """Lets go of the columns that have left a window, and lists them: seat, first, end.

        The scheduler never says when it frees them, so this is the earliest that it may.
        """
        policy, firsts = self.policies[group], self.firsts[group]
        if not policy.reach:
            return []
        now = (self.ends - policy.reach) // policy.page
        slid = [(seat, int(firsts[seat]), int(now[seat])) for seat in np.flatnonzero(now > firsts).tolist()]
        np.maximum(firsts, now, out=firsts)
        return slid

    def held(self, group: int, seat: int) -> Ints:
        return self.blocks[group][seat, self.firsts[group][seat] : self.counts[group][seat]].astype(np.int64)

    def spans(self, group: int) -> tuple[Ints, Ints]:
        """For each seat, its first live position and how many there are."""
        page = self.policies[group].page
        starts = self.firsts[group] * page
        return starts, np.maximum(np.minimum(self.ends, self.counts[group] * page) - starts, 0)

    def slots(self, group: int, seats: Ints, positions: Ints) -> Ints:
        """Where the positions belong, or -1 where the table has no block for them."""
        page, table = self.policies[group].page, self.blocks[group]
        columns, offsets = np.divmod(positions, page)
        inside = (columns >= 0) & (columns < self.counts[group][seats])
        blocks = table[seats, columns * inside].astype(np.int64) * inside
        return np.where(blocks > 0, blocks * page + offsets, -1)

    def are_live(self, group: int, rows: Rows) -> Flags:
        start = self.firsts[group][rows.seats] * self.policies[group].page
        inside = (rows.positions >= start) & (rows.positions < self.ends[rows.seats]) & (rows.slots >= 0)
        return np.asarray(inside & (rows.slots == self.slots(group, rows.seats, rows.positions)))

    def snapshot(self) -> Changes:
        """What turns empty tables into these."""
        groups = range(max(self.policies, default=-1) + 1)

        def blocks(seat: int) -> Blocks:
            return [self.blocks[g][seat, : self.counts[g][seat]].tolist() if g in self.blocks else () for g in groups]

        return Changes(admitted=[Holding(s, req, int(self.ends[s]), blocks(s)) for req, s in self.seats.items()])
