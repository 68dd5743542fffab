"""The record of one rank's live weights, a line of its own between two steps. docs/format.md is its specification."""

from dataclasses import dataclass, field
from typing import Any, Self

import orjson

from .shapes import build

KEY = "live_weights"

LOAD = "load"
UPDATE = "update"
WAKE = "wake"
DISCARD = "discard"  # the weights were thrown away, so an update may rightly bring the same ones back


@dataclass(frozen=True)
class Weight:
    """One parameter or buffer, as this rank holds it."""

    name: str
    dtype: str
    shape: list[int]
    hash: str
    norm: float  # of its finite values
    nonfinite: int = 0
    buffer: bool = False
    replicated: bool = False  # the same on every tensor-parallel rank
    moves: bool = False  # the engine may rewrite it while serving


@dataclass(frozen=True)
class Weighing:
    causes: list[str]  # what happened since the last one
    version: int  # the updates and wake-ups so far
    weights: int  # as the steps that use these weights count them
    tensors: list[Weight]
    received: int | None = None  # how many tensors the model's loader was given, if it says
    unread: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        weighing = build(cls, fields[KEY])
        for shape in (tensor.shape for tensor in weighing.tensors):
            if len(shape) > 16 or not all(type(size) is int and 0 <= size < 1 << 48 for size in shape):
                raise ValueError("a `shape` is not a list of sizes")
        return weighing

    def encode(self, step: int) -> bytes:
        """Flags and counts that are off are left out: a large model has thousands of tensors."""
        optional = ("nonfinite", "buffer", "replicated", "moves")
        tensors = [{k: v for k, v in vars(tensor).items() if v or k not in optional} for tensor in self.tensors]
        return orjson.dumps({KEY: vars(self) | {"tensors": tensors}, "step": step}, option=orjson.OPT_APPEND_NEWLINE)
