"""What checks find, and how much they covered."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, Self

from .phrases import utc

Severity = Literal["fault", "note"]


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
    file: str | None = None  # a weight file's name
    victims: list[str] | None = None  # every request that is known to be affected. For a fault, `req` at least.
    time: float | None = None  # Unix time: of its step, or without one, of its run's start

    def __post_init__(self) -> None:
        if self.victims is None and self.req is not None and self.decides:
            object.__setattr__(self, "victims", [self.req])

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Of all of another's. A wide fault has millions of findings, and a frozen class's `__init__` is slow."""
        finding = object.__new__(cls)
        vars(finding).update(fields)
        return finding

    @property
    def decides(self) -> bool:
        """Whether it rules out a clean verdict."""
        return self.severity == "fault" or self.missing_evidence

    @property
    def place(self) -> str:
        numbers = {"step": self.step, "rank": self.rank, "position": self.pos}
        parts = [f"{name} {value}" for name, value in numbers.items() if value is not None]
        return " · ".join([*parts, self.file] if self.file and self.file not in self.title else parts)

    @property
    def when(self) -> str:
        """Empty unless it is about a step."""
        return utc(self.time) if self.time and self.step is not None else ""

    @property
    def place_and_time(self) -> str:
        return " · ".join(filter(None, [self.place, self.when]))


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


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Faults, then missing evidence, then other notes, each in the order given."""
    return sorted(findings, key=lambda finding: (finding.severity != "fault", not finding.missing_evidence))
