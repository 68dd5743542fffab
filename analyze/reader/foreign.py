"""What the reader needs of another recorder's format. The command line supplies these."""

from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .runs import Run
    from .segments import Segment

Fields = dict[str, Any]


class Record(Protocol):
    """A step in any format."""

    @property
    def step(self) -> int: ...

    @property
    def time(self) -> float: ...


class ForeignFormat(Protocol):
    @property
    def name(self) -> str: ...

    def matches(self, fields: Fields) -> bool:
        """Whether a line is a header or a step in this format."""

    def rank_of(self, path: Path, fields: Fields) -> int: ...

    def describe_first_step(self, fields: Fields) -> Hashable:
        """What `group_runs` needs of a segment's first step."""

    def group_runs(self, segments: "list[Segment]") -> "list[Run]":
        """The latest last."""

    def skim(self, line: bytes) -> Fields | None:
        """Parses a line, and may leave out what only a heat map needs."""

    def decode(self, fields: Fields) -> Record: ...
