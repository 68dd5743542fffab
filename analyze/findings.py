"""What checks return. Text, JSON and HTML are three renderings of these."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

Severity = Literal["fault", "note"]

# A finding's place within its step, before and after the checkpoints, which count from 0.
INPUTS = -1
SAMPLING = 1_000_000


class Verdict(IntEnum):
    """The values are exit codes."""

    CLEAN = 0
    FAULT = 1
    INCONCLUSIVE = 3


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    title: str
    message: str
    step: int | None = None
    rank: int | None = None
    req: str | None = None
    pos: int | None = None
    layer: int | None = None
    checkpoint: str | None = None
    last_good: str | None = None
    other_req: str | None = None
    ranks: list[int] | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    next: str | None = None
    missing_evidence: bool = False  # the run cannot be called clean
    tensor: str | None = None  # a weight's name


@dataclass(frozen=True)
class Coverage:
    """Whether a check ran, and on how much."""

    name: str
    ran: bool
    rows: int = 0
    reason: str | None = None  # why it did not run
    detail: str | None = None  # what it covered

    @classmethod
    def of(cls, name: str, rows: int, detail: str, otherwise: str) -> "Coverage":
        """A check that covered no row did not run."""
        return cls(name, True, rows, detail=detail) if rows else cls(name, False, reason=otherwise)
