"""What the weights commands conclude."""

from dataclasses import dataclass
from typing import Any

from ..findings import Coverage, Finding, Verdict


@dataclass(frozen=True)
class WeightFinding(Finding):
    tensor: str | None = None
    file: str | None = None


def fault(kind: str, title: str, message: str, **details: Any) -> WeightFinding:
    return WeightFinding(kind, "fault", title, message, **details)


def note(kind: str, title: str, message: str, **details: Any) -> WeightFinding:
    return WeightFinding(kind, "note", title, message, **details)


class DamageError(Exception):
    """A broken weight file. That is a fault, where a file that we cannot or will not read is an `InputError`."""

    def __init__(self, kind: str, file: str, problem: str) -> None:
        super().__init__(kind, file, problem)
        self.kind, self.file, self.problem = kind, file, problem

    def finding(self, tensor: str | None = None) -> WeightFinding:
        title = f"{self.file} is {self.kind.removesuffix('_shard')}"
        lost = f" {tensor} could not be read." if tensor else ""
        return fault(self.kind, title, f"{self.file} {self.problem}.{lost}", file=self.file, tensor=tensor)


def corrupt(file: str, problem: str) -> DamageError:
    return DamageError("corrupt_shard", file, problem)


def truncated(file: str, size: int, needed: int) -> DamageError:
    return DamageError("truncated_shard", file, f"has {size:,} bytes, and its contents need {needed:,}")


@dataclass(frozen=True)
class Outcome:
    findings: list[WeightFinding]
    checks: list[Coverage]

    def __post_init__(self) -> None:
        self.findings.sort(key=lambda finding: (finding.severity != "fault", not finding.missing_evidence))

    @property
    def faults(self) -> list[WeightFinding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    @property
    def verdict(self) -> Verdict:
        if self.faults:
            return Verdict.FAULT
        return Verdict.INCONCLUSIVE if any(finding.missing_evidence for finding in self.findings) else Verdict.CLEAN
