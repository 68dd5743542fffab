"""Remembers, on disk, where each prefix was first computed, so that twins meet however far apart they ran."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import orjson

from ....tap.mixing import GAMMA, Hashes
from ....tap.record import Step
from ...stream import Moment
from ..base import Context

_SCHEMA = """
CREATE TABLE firsts (key INTEGER PRIMARY KEY, digest, req, step, row, suspect, batch);
CREATE TABLE batches (id INTEGER PRIMARY KEY, places);
"""


@dataclass(frozen=True)
class Batch:
    """A step on the ranks that fingerprinted the same rows."""

    steps: dict[int, Step]

    @classmethod
    def of(cls, records: dict[int, Step]) -> "Batch":
        lead = next(iter(records.values()))
        return cls({r: s for r, s in records.items() if s.reqs == lead.reqs and np.array_equal(s.rows, lead.rows)})

    @cached_property
    def lead(self) -> Step:
        return next(iter(self.steps.values()))

    @cached_property
    def digests(self) -> Hashes:
        """One number for each row, equal only if all its fingerprints on all ranks are."""
        return np.asarray(np.sum([step.prints.digests() for step in self.steps.values()], 0, np.uint64))

    def req(self, row: int) -> str:
        return self.lead.req_of(self.lead.rows[row])


@dataclass(frozen=True)
class First:
    """The first row that had some prefix."""

    digest: int
    req: str
    step: int
    row: int
    suspect: bool  # its request had split from a twin by then
    batch: int


class Index:
    def __init__(self, context: Context[Step]) -> None:
        self._db, self._streams = context.scratch.db, context.streams
        self._db.executescript(_SCHEMA)
        self.load = lru_cache(8)(self._load)

    def lookup(self, key: int, weights: int) -> First | None:
        query = "SELECT digest, req, step, row, suspect, batch FROM firsts WHERE key = ?"
        found = self._db.execute(query, (_signed(key + weights * GAMMA),)).fetchone()
        return First(found[0] % (1 << 64), *found[1:]) if found else None

    def add(self, moment: Moment[Step], batch: Batch, rows: list[tuple[int, bool]]) -> None:
        """`rows` are (row, suspect), for prefixes that are not here yet."""
        if not rows:
            return
        places = orjson.dumps([(rank, *moment.places[rank]) for rank in batch.steps])
        number = self._db.execute("INSERT INTO batches (places) VALUES (?)", (places,)).lastrowid
        keys, digests, salt = batch.lead.keys.tolist(), batch.digests.tolist(), batch.lead.weights * GAMMA
        self._db.executemany(
            "INSERT INTO firsts VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (_signed(keys[row] + salt), _signed(digests[row]), batch.req(row), moment.step, row, suspect, number)
                for row, suspect in rows
            ),
        )

    def _load(self, number: int) -> Batch:
        (places,) = self._db.execute("SELECT places FROM batches WHERE id = ?", (number,)).fetchone()
        return Batch({rank: self._streams[rank].reread((piece, at)) for rank, piece, at in orjson.loads(places)})


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)
