"""What the cache ledger writes into a tap: the events that it saw, and how much it looked at."""

from dataclasses import dataclass, field
from typing import Any, Self

import orjson

from .shapes import build

NOTES = ("old_weights_prefix",)  # keeping such pages is a supported choice


@dataclass(frozen=True)
class Event:
    """Something that must not happen to a cache. It happened no earlier than step `since`."""

    kind: str
    req: str
    pos: int
    since: int
    checkpoints: list[str] = field(default_factory=list)  # the layers that it touches, if not all alike
    slot: int | None = None
    other_req: str | None = None
    other_pos: int | None = None
    detail: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tally:
    """Counts since the last record. A row is one token in one cache group, with all its layers."""

    written: int = 0  # rows whose hashes were entered
    audited: int = 0  # rows read again and compared
    unaudited: int = 0  # rows let go without a last look
    waiting: int = 0  # live rows that this step did not read again; not a running count
    adopted: int = 0  # rows whose writer is unknown, which are watched from now on
    slots: int = 0  # rows whose slots were checked against a block table
    tables: int = 0  # entries of the device's block tables that were checked
    hits: int = 0  # rows and states that prefix hits took over, and whose origin was checked
    foreign: int = 0  # those whose origin is unknown
    states: int = 0  # recurrent states compared with what their request left
    plans: int = 0  # rows whose sparse-attention plans were checked

    def to_json(self) -> dict[str, int]:
        return {name: count for name, count in vars(self).items() if count}


@dataclass(frozen=True)
class Audit:
    """The ledger's part of a step, or a line of its own for a look that it took after step `step`."""

    step: int
    audit: Tally = field(default_factory=Tally)
    events: list[Event] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return build(cls, fields)

    @property
    def has_fault(self) -> bool:
        return any(event.kind not in NOTES for event in self.events)

    def to_json(self) -> dict[str, Any]:
        return {"audit": self.audit.to_json(), **({"events": self.events} if self.events else {})}

    def encode(self) -> bytes:
        return orjson.dumps(self.to_json() | {"step": self.step}, option=orjson.OPT_APPEND_NEWLINE)
