"""What the auditor tells the ledger, beside the hashes that come from the device."""

from dataclasses import dataclass, field

from ..events import Audit, Tally
from .tables import Changes, Policy, Rows


@dataclass(frozen=True)
class Column:
    """One layer's place in a group's hashes."""

    checkpoint: str
    first: int  # the index of its first element in the unsharded row
    width: int


@dataclass(frozen=True)
class Layout:
    policies: dict[int, Policy]
    columns: dict[int, list[Column]]
    seats: int
    loads_pages: bool  # a KV connector may fill pages behind the tap's back


@dataclass
class Entry:
    changes: Changes = field(default_factory=Changes)
    layout: Layout | None = None  # start again from nothing, with this layout
    audited: dict[int, Rows] = field(default_factory=dict)  # for each group, the rows of `audited<group>`
    table_starts: dict[int, int] = field(default_factory=dict)  # the first column of `table<group>`
    unaudited: int = 0  # rows that a last look had to leave out
    waiting: int = 0  # live rows that a step did not read again

    def unseen(self, step: int) -> Audit:
        """The record of a last look that could not be taken or judged."""
        return Audit(step, Tally(unaudited=self.unaudited + sum(len(rows.slots) for rows in self.audited.values())))
