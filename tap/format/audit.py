"""Events, which are what the checks on one rank find, and the cache ledger's record of its work."""

from dataclasses import dataclass, field
from typing import Any

import orjson
from numpy.typing import NDArray

from .fingerprints import unpack
from .types import Int

_NOTES = ("old_weights_prefix",)  # keeping such blocks is a supported choice
SPAN_ROWS = 16
SPAN_SUMS = 4


@dataclass(frozen=True)
class Event:
    """Something that must not happen to a request. It happened no earlier than step `since`."""

    kind: str
    req: str  # empty if it can reach any request
    pos: Int
    since: Int
    checkpoints: list[str] = field(default_factory=list)  # those that it affects, unless it affects all
    slot: Int | None = None
    other_req: str | None = None
    other_pos: Int | None = None
    detail: dict[str, Any] = field(default_factory=dict)

    @property
    def is_fault(self) -> bool:
        return self.kind not in _NOTES

    @property
    def victims(self) -> list[str]:
        """Every request that it is known to reach."""
        listed = self.detail.get("victims")
        return [str(req) for req in listed] if isinstance(listed, list) else [self.req] if self.req else []


@dataclass
class AuditCounts:
    """Counts since the last record. A row is one token in one cache group, with all its layers.

    A journal lists them in this order.
    """

    written: Int = 0  # rows whose hashes were stored
    audited: Int = 0  # rows re-checked against those hashes
    unaudited: Int = 0  # rows freed before their final audit
    waiting: Int = 0  # live rows that this step did not re-check; not a running count
    adopted: Int = 0  # rows whose writer is unknown, which are tracked from now on
    slots: Int = 0  # rows whose slots were checked against a block table
    tables: Int = 0  # entries of the device's block tables that were checked
    hits: Int = 0  # rows and states that prefix hits reused, and whose origin was checked
    foreign: Int = 0  # those whose origin is unknown
    states: Int = 0  # recurrent states compared with what their request's last step wrote
    plans: Int = 0  # rows whose sparse-attention plans were checked
    unspanned: Int = 0  # rows that a KV connector may have loaded, and that are in no `CacheSpans`
    null_rows: Int = 0  # rows of the null block that were checked for NaN and infinity
    state_elements: Int = 0  # in the recurrent states that were compared, those of prefix hits included
    unread_state_elements: Int = 0  # in those among them that were compared by a sample alone


@dataclass(frozen=True)
class CacheSpans:
    """Runs of SPAN_ROWS cache rows, from a multiple of that, by which a KV connector's loads are checked."""

    columns: list[Int]  # the cache group's checkpoints, by their place in the header
    keys: str  # packed: the prefix key of each span's last row
    hashes: str
    sums: str
    req: str | None = None  # None: the step wrote them. Otherwise this request was admitted with them,
    pos: Int = 0  # one after the other from this position

    def __post_init__(self) -> None:
        self.arrays()  # damage is refused where its line is known

    def arrays(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The keys, the hashes as [spans, columns], and the sums as [spans, columns, SPAN_SUMS]."""
        keys = unpack(self.keys, "<i8", (-1,))
        shape = len(keys), len(self.columns)
        return keys, unpack(self.hashes, "<u4", shape), unpack(self.sums, "<f2", (*shape, SPAN_SUMS))


@dataclass(frozen=True)
class AuditRecord:
    """The ledger's part of a step, or a line of its own for an audit between step `step` and the next."""

    step: int
    counts: AuditCounts = field(default_factory=AuditCounts)
    events: list[Event] = field(default_factory=list)
    spans: list[CacheSpans] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        counts = {name: count for name, count in vars(self.counts).items() if count}
        lists = {"events": self.events, "spans": self.spans}
        return {"audit": counts} | {name: items for name, items in lists.items() if items}

    def encode(self) -> bytes:
        return orjson.dumps(self.to_json() | {"step": self.step}, option=orjson.OPT_APPEND_NEWLINE)
