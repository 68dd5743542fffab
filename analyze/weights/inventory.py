"""What a path holds, whatever its format."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed

from .config import ModelConfig
from .files import File, Location
from .findings import note
from .tensor import Tensor
from .text import read_object


@dataclass(frozen=True)
class Checksum:
    file: str
    tensors: tuple[str, ...]  # those that it covers, unless that is the whole file
    size: int
    source: str
    holds: Callable[[], bool]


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
    is_whole: bool = False  # it should be all of a model, and not one shard of it
    is_sliced: bool = False  # each rank's slices are tensors of their own
    config_folder: Location | None = None  # unless it is `folder`
    # Read for their values, but no tensors of the model: replicas, optimizer partitions, parts that cannot be joined.
    rank_parts: dict[str, Tensor] = field(default_factory=dict)
    companions: list[str] = field(default_factory=list)  # other files that a loader or a resumed run reads
    other_files: list[str] = field(default_factory=list)  # weights beside these, which were not read
    checksums: list[Checksum] = field(default_factory=list)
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

    def add_rank_part(self, tensor: Tensor) -> None:
        if tensor.elements:
            tensor = replace(tensor, path=(*tensor.path[:-1], f"{tensor.path[-1]} ({tensor.file_at()})"))
            self.rank_parts[tensor.name] = tensor

    @property
    def stored(self) -> dict[str, Tensor]:
        """All that has values to check."""
        return self.tensors | self.rank_parts

    def beside(self, name: str) -> File | None:
        """A file that describes the model, such as its config or its tokenizer."""
        return ((self.config_folder or self.folder) / name).file()

    def settings(self, name: str) -> ModelConfig:
        """Empty if the file is absent or broken: `verify` reports that, and the other commands can do without."""
        with suppress(InputError):
            if file := self.beside(name):
                return ModelConfig(read_object(file), name)
        return ModelConfig()

    @cached_property
    def config(self) -> ModelConfig:
        names = ["config.json", "params.json"]
        if any(file.name.startswith("consolidated") for file in self.files):
            names.reverse()
        return next((config for config in map(self.settings, names) if config.values), ModelConfig())

    def with_values(self) -> tuple[list[Tensor], list[Finding]]:
        """The tensors whose values can be decoded, and findings for the others."""
        reasons = {tensor: _why_undecodable(tensor) for tensor in self.stored.values()}
        readable = [tensor for tensor, why in reasons.items() if why is None]
        return readable, [_not_read(tensor, why) for tensor, why in reasons.items() if why and why != LOST]

    def unread_files(self, read: Iterable[str] = ()) -> list[Finding]:
        if not (others := sorted(set(self.other_files).difference(read))):
            return []
        message = f"{self.shown} also holds {listed(others)}. To check one, give its path."
        return [note("other_files", f"{count(len(others), 'other file')} not read", message)]

    def emptiness(self) -> list[Finding]:
        if self.tensors or any(finding.decides for finding in self.findings):
            return []
        return [note("no_tensors", "no tensors", f"{self.shown} holds no tensor.", missing_evidence=True)]


# The reason for a tensor whose damage has a finding of its own.
LOST = "its data is damaged"


def _not_read(tensor: Tensor, why: str) -> Finding:
    title, place = f"{tensor.name} was not read", {"tensor": tensor.name, "file": tensor.file_at()}
    return note("not_read", title, f"{title}: {why}.", missing_evidence=True, **place)


def _why_undecodable(tensor: Tensor) -> str | None:
    return tensor.unreadable or (f"{tensor.dtype.name} cannot be decoded" if tensor.dtype.kind == "opaque" else None)
