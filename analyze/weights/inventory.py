"""What a path holds, whatever its format."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tapreport.analyze.result.finding import Finding

from .files import File, Location
from .findings import note
from .tensor import Tensor


@dataclass
class Weights:
    shown: str  # the path that was read
    folder: Location
    format: str = ""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    skipped: int = 0  # entries that are not tensors
    index: str | None = None  # the index's file
    needs_config: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    megatron_args: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def add(self, tensor: Tensor) -> None:
        """A second tensor of one name gets a number, so that it is still read."""
        while tensor.name in self.tensors:
            tensor = replace(tensor, path=(*tensor.path[:-1], f"{tensor.path[-1]}#{len(self.tensors)}"))
        self.tensors[tensor.name] = tensor

    @property
    def damaged(self) -> bool:
        return any(finding.severity == "fault" for finding in self.findings)

    def setting(self, key: str) -> Any:
        """From config.json. A multimodal model keeps its language model's apart."""
        inner = self.config.get("text_config")
        return inner[key] if isinstance(inner, dict) and key in inner else self.config.get(key)

    def unread(self, names: Iterable[tuple[str, str]]) -> list[Finding]:
        """A note for each tensor that goes unchecked, and why. It keeps the verdict from being clean."""
        return [
            note(
                "not_read",
                f"{name} was not read",
                f"{name} was not read: {why}.",
                tensor=name,
                file=self.tensors[name].file_at(),
                missing_evidence=True,
            )
            for name, why in names
        ]

    def with_values(self) -> tuple[list[Tensor], list[Finding]]:
        """The tensors whose values can be decoded, and findings for the others."""
        reasons = {name: _why_undecodable(tensor) for name, tensor in self.tensors.items()}
        readable = [self.tensors[name] for name, why in reasons.items() if why is None]
        return readable, self.unread((name, why) for name, why in reasons.items() if why and why != LOST)

    def emptiness(self) -> list[Finding]:
        if self.tensors or self.damaged:
            return []
        return [note("no_tensors", "no tensors", f"{self.shown} holds no tensor.", missing_evidence=True)]


# The reason for a tensor whose damage has a finding of its own.
LOST = "its data is damaged"


def _why_undecodable(tensor: Tensor) -> str | None:
    return tensor.unreadable or (f"{tensor.dtype.name} cannot be decoded" if tensor.dtype.kind == "opaque" else None)
