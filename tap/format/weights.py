"""The record of one rank's live weights, a line of its own between two steps. docs/format.md is its specification."""

from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
import orjson
from msgspec import Meta

from .types import Int, Ints

KEY = "live_weights"

LOAD = "load"
UPDATE = "update"
WAKE = "wake"
RELOAD = "reload"  # beside `update`: the engine read the files that it started from
DISCARD = "discard"  # the weights were thrown away, so an update may rightly bring the same ones back


@dataclass(frozen=True)
class Weight:
    """One parameter or buffer, as this rank holds it."""

    name: str
    dtype: str
    shape: Annotated[list[Annotated[int, Meta(ge=0, lt=1 << 48)]], Meta(max_length=16)]
    hash: str
    norm: float  # of its finite values
    nonfinite: Int = 0
    buffer: bool = False
    replicated: bool = False  # the same on every tensor-parallel rank
    moves: bool = False  # the engine may rewrite it while serving


def with_totals(described: list[Weight], totals: Ints) -> list[Weight]:
    """A row of `totals` is a hash, and as float64 the count of non-finite values and the sum of squares."""
    hashes, sums = totals.view(np.uint64)[:, 0].tolist(), np.nan_to_num(totals.view(np.float64)[:, 1:]).tolist()
    return [
        replace(weight, hash=f"{hashed:016x}", nonfinite=int(nonfinite), norm=float(f"{squares**0.5:.7g}"))
        for weight, hashed, (nonfinite, squares) in zip(described, hashes, sums, strict=True)
    ]


@dataclass(frozen=True)
class WeightsRecord:
    causes: list[str]  # what happened since the last record
    version: Int  # the updates and wake-ups so far
    weights: Int  # the `weight_version` of the steps that use these weights
    tensors: list[Weight]
    received: Int | None = None  # how many tensors the model's loader was given, if it says
    unread: list[str] = field(default_factory=list)

    def encode(self, step: int) -> bytes:
        """Flags and counts that are off are left out: a large model has thousands of tensors."""
        optional = ("nonfinite", "buffer", "replicated", "moves")
        tensors = [{k: v for k, v in vars(tensor).items() if v or k not in optional} for tensor in self.tensors]
        return orjson.dumps({KEY: vars(self) | {"tensors": tensors}, "step": step}, option=orjson.OPT_APPEND_NEWLINE)
