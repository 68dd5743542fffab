"""Remembers, on disk, where each prefix was first computed, so that twins meet however far apart they ran."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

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
_SIEVE = 1 << 22
_MOST_PARAMETERS = 900  # older SQLite builds take 999


@dataclass(frozen=True)
class Batch:
    """A step on the ranks that fingerprinted the same rows."""

    steps: dict[int, Step]

    @classmethod
    def of(cls, records: dict[int, Step]) -> "Batch":
        lead = next(iter(records.values()))

        def alike(step: Step) -> bool:
            return lead.shares_batch(step) or (step.reqs == lead.reqs and np.array_equal(step.rows, lead.rows))

        return cls({rank: step for rank, step in records.items() if alike(step)})

    @cached_property
    def lead(self) -> Step:
        return next(iter(self.steps.values()))

    @cached_property
    def digests(self) -> Hashes:
        """One number for each row, equal only if all its fingerprints on all ranks are."""
        return reduce(np.add, [step.prints.digests() for step in self.steps.values()])

    @cached_property
    def reqs(self) -> list[str]:
        """For each row."""
        return [self.lead.reqs[owner] for owner in self.lead.row_owners.tolist()]

    def req(self, row: int) -> str:
        return self.reqs[row]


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
        self._sieve = bytearray(_SIEVE)  # most prefixes are new, and a 0 here says so without a query
        self.load = lru_cache(8)(self._load)

    def lookup(self, step: Step) -> dict[int, First]:
        """The prefixes of the step's rows that are here, by key."""
        both = zip(_salted(step), step.keys.tolist(), strict=True)
        keys = {salted: key for salted, key in both if self._sieve[salted % _SIEVE]}
        wanted, found = list(keys), {}
        for start in range(0, len(wanted), _MOST_PARAMETERS):
            some = wanted[start : start + _MOST_PARAMETERS]
            query = f"SELECT * FROM firsts WHERE key IN ({','.join('?' * len(some))})"
            for key, digest, *rest in self._db.execute(query, some):
                found[keys[key]] = First(digest % (1 << 64), *rest)
        return found

    def add(self, moment: Moment[Step], batch: Batch, rows: list[tuple[int, bool]]) -> None:
        """`rows` are (row, suspect), for prefixes that are not here yet."""
        if not rows:
            return
        places = orjson.dumps([(rank, *moment.places[rank]) for rank in batch.steps])
        number = self._db.execute("INSERT INTO batches (places) VALUES (?)", (places,)).lastrowid
        keys, digests, reqs = _salted(batch.lead), batch.digests.view(np.int64).tolist(), batch.reqs
        for row, _ in rows:
            self._sieve[keys[row] % _SIEVE] = 1
        self._db.executemany(
            "INSERT INTO firsts VALUES (?, ?, ?, ?, ?, ?, ?)",
            [(keys[row], digests[row], reqs[row], moment.step, row, int(suspect), number) for row, suspect in rows],
        )

    def _load(self, number: int) -> Batch:
        (places,) = self._db.execute("SELECT places FROM batches WHERE id = ?", (number,)).fetchone()
        return Batch({rank: self._streams[rank].reread((piece, at)) for rank, piece, at in orjson.loads(places)})


def _salted(step: Step) -> list[int]:
    """The rows' keys under the step's weights, signed as the database wants them."""
    keys = step.keys + np.uint64(step.weights * GAMMA % (1 << 64)) if step.weights else step.keys
    return list(keys.view(np.int64).tolist())
