"""Events, which are what the checks on one rank find, and the cache ledger's record of its work."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from .types import Int

_NOTES = ("old_weights_prefix",)  # keeping such blocks is a supported choice


@dataclass(frozen=True)
class Event:
    """Something that must not happen to a request. It happened no earlier than step `since`."""

    kind: str
    req: str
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


@dataclass
class AuditCounts:
    """Counts since the last record. A row is one token in one cache group, with all its layers."""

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


@dataclass(frozen=True)
class AuditRecord:
    """The ledger's part of a step, or a line of its own for an audit between step `step` and the next."""

    step: int
    counts: AuditCounts = field(default_factory=AuditCounts)
    events: list[Event] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        counts = {name: count for name, count in vars(self.counts).items() if count}
        return {"audit": counts, **({"events": self.events} if self.events else {})}

    def encode(self) -> bytes:
        return orjson.dumps(self.to_json() | {"step": self.step}, option=orjson.OPT_APPEND_NEWLINE)
