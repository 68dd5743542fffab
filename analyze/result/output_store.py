"""Sampled tokens on disk. They arrive by step, and are packed by request."""

import sqlite3
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.types import Floats, Ints

_FIGURES = ("gap", "logprob", "returned")  # NaN where there is none
OUTPUT = np.dtype([*((name, "<i8") for name in ("step", "pos", "token")), *((name, "<f8") for name in _FIGURES)])
Output = NDArray[Any]
NO_POSITION = np.iinfo(np.int64).min

_MOST_WAITING = 1 << 16  # tokens
_MOST_WAITING_STEPS = 1 << 10


class OutputStore:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.execute("CREATE TABLE outputs (request INTEGER, types, data)")
        db.execute("CREATE INDEX outputs_by_request ON outputs (request)")
        self._waiting: list[tuple[Any, ...]] = []
        self._tokens = 0

    def add(self, step: int, requests: Ints, pos: Ints, token: Ints, *figures: Floats | None) -> None:
        """An entry for each token. `figures` are the gaps, the model's logprobs and those that were returned."""
        self._waiting.append((step, requests, pos, token, *figures))
        self._tokens += len(token)
        if self._tokens >= _MOST_WAITING or len(self._waiting) >= _MOST_WAITING_STEPS:
            self._flush()

    def get(self, request: int) -> Output:
        """In the order in which they were sampled."""
        if self._waiting:
            self._flush()
        found = self._db.execute("SELECT types, data FROM outputs WHERE request = ? ORDER BY rowid", (request,))
        parts = [np.frombuffer(data, _packed_type(types)) for types, data in found]
        output, start = np.empty(sum(map(len, parts)), OUTPUT), 0
        for part in parts:
            output[start : start + len(part)] = part
            start += len(part)
        return output

    def _flush(self) -> None:
        steps, requests, *columns = zip(*self._waiting, strict=True)
        sizes, owners = list(map(len, requests)), np.concatenate(requests)
        self._waiting, self._tokens = [], 0
        order = np.argsort(owners, kind="stable")
        arrays = [_narrowed(each[order]) for each in (np.repeat(steps, sizes), *(_joined(c, sizes) for c in columns))]
        types = "".join(each.dtype.char for each in arrays)
        packed = np.rec.fromarrays(arrays, _packed_type(types))
        numbers, starts = np.unique(owners[order], return_index=True)
        data, edges = packed.tobytes(), (np.append(starts, len(order)) * packed.itemsize).tolist()
        rows = zip(numbers.tolist(), edges, edges[1:], strict=False)
        self._db.executemany("INSERT INTO outputs VALUES (?, ?, ?)", ((n, types, data[a:b]) for n, a, b in rows))


def _joined(parts: tuple[NDArray[Any] | None, ...], sizes: list[int]) -> NDArray[Any]:
    unknown = np.full(max(sizes), np.nan)
    return np.concatenate([unknown[:size] if part is None else part for part, size in zip(parts, sizes, strict=True)])


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """In four bytes, if that loses nothing."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
    return narrow if ((narrow == values) | (values != values)).all() else values


@cache
def _packed_type(types: str) -> "np.dtype[Any]":
    return np.dtype(list(zip(OUTPUT.names or (), types, strict=True)))
