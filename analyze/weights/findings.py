"""The findings of the weights commands."""

from typing import Any

from tapreport.analyze.result.finding import Finding


def fault(kind: str, title: str, message: str, **details: Any) -> Finding:
    return Finding(kind, "fault", title, message, **details)


def note(kind: str, title: str, message: str, **details: Any) -> Finding:
    return Finding(kind, "note", title, message, **details)


class DamageError(Exception):
    """A broken weight file. That is a fault, where a file that we cannot or will not read is an `InputError`."""

    def __init__(self, kind: str, file: str, problem: str) -> None:
        super().__init__(kind, file, problem)
        self.kind, self.file, self.problem = kind, file, problem

    def finding(self, tensor: str | None = None) -> Finding:
        title = f"{self.file} is {self.kind.removesuffix('_shard')}"
        lost = f" {tensor} could not be read." if tensor else ""
        return fault(self.kind, title, f"{self.file} {self.problem}.{lost}", file=self.file, tensor=tensor)


def corrupt(file: str, problem: str) -> DamageError:
    return DamageError("corrupt_shard", file, problem)


def truncated(file: str, size: int, needed: int) -> DamageError:
    return DamageError("truncated_shard", file, f"has {size:,} bytes, and its contents need {needed:,}")
