"""Record lines that are not steps, such as an idle server's cache audit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .errors import WRONG_SHAPE, wrong_shape

T = TypeVar("T")

# A step that has lost one of these is damaged, and must not pass for another kind of record.
_STEP_KEYS = frozenset({"reqs", "positions", "seq_lens"})


@dataclass(frozen=True)
class Aside:
    rank: int
    step: int  # the last step before it, or 0
    fields: dict[str, Any]  # the whole line
    where: Callable[[], str]  # its file and line

    def parse(self, read: Callable[[dict[str, Any]], T]) -> T:
        """`read(fields)`. If that refuses their shape, the user is told the file and the line."""
        try:
            return read(self.fields)
        except WRONG_SHAPE as error:
            raise wrong_shape(self.where(), error) from None


def is_aside(fields: dict[str, Any]) -> bool:
    return type(fields.get("step")) is int and _STEP_KEYS.isdisjoint(fields)
