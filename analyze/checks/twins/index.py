"""Remembers, on disk, where each prefix was first computed, so that twins meet however far apart they ran."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import orjson

from tapreport.analyze.checks.base import Context
from tapreport.analyze.reader.aligned_step import AlignedStep
from tapreport.analyze.reader.stream import StepGroup
from tapreport.tap.format.hashing import GAMMA
from tapreport.tap.format.records import Step

_SCHEMA = """
CREATE TABLE firsts (key INTEGER PRIMARY KEY, digest, req, step, row, suspect, batch);
CREATE TABLE batches (id INTEGER PRIMARY KEY, places);
"""
_SIEVE = 1 << 22
_MOST_PARAMETERS = 900  # older SQLite builds take 999


@dataclass(frozen=True)
class FirstRow:
    """The first row that had some prefix."""

    digest: int
    req: str
    step: int
    row: int
    suspect: bool  # its request had split from a twin by then
    batch: int


class PrefixIndex:
    def __init__(self, context: Context[Step]) -> None:
        self._db, self._streams = context.store.db, context.streams
        self._db.executescript(_SCHEMA)
        self._sieve = bytearray(_SIEVE)  # most prefixes are new, and a 0 here says so without a query
        self.load = lru_cache(8)(self._load)

    def lookup(self, step: Step) -> dict[int, FirstRow]:
        """The prefixes of the step's rows that are here, by key."""
        both = zip(_salted(step), step.keys.tolist(), strict=True)
        keys = {salted: key for salted, key in both if self._sieve[salted % _SIEVE]}
        wanted, found = list(keys), {}
        for start in range(0, len(wanted), _MOST_PARAMETERS):
            some = wanted[start : start + _MOST_PARAMETERS]
            query = f"SELECT * FROM firsts WHERE key IN ({','.join('?' * len(some))})"
            for key, digest, *rest in self._db.execute(query, some):
                found[keys[key]] = FirstRow(digest % (1 << 64), *rest)
        return found

    def add(self, group: StepGroup[Step], batch: AlignedStep, rows: list[tuple[int, bool]]) -> None:
        """`rows` are (row, suspect), for prefixes that are not here yet."""
        if not rows:
            return
        places = orjson.dumps([(rank, *group.places[rank]) for rank in batch.steps])
        number = self._db.execute("INSERT INTO batches (places) VALUES (?)", (places,)).lastrowid
        keys, digests, reqs = _salted(batch.first_rank), batch.digests.view(np.int64).tolist(), batch.reqs
        for row, _ in rows:
            self._sieve[keys[row] % _SIEVE] = 1
        self._db.executemany(
            "INSERT INTO firsts VALUES (?, ?, ?, ?, ?, ?, ?)",
            [(keys[row], digests[row], reqs[row], group.step, row, int(suspect), number) for row, suspect in rows],
        )

    def _load(self, number: int) -> AlignedStep:
        (places,) = self._db.execute("SELECT places FROM batches WHERE id = ?", (number,)).fetchone()
        return AlignedStep(
            {rank: self._streams[rank].reread((segment, at)) for rank, segment, at in orjson.loads(places)}
        )


def _salted(step: Step) -> list[int]:
    """The rows' keys under the step's weights, signed as the database wants them."""
    keys = step.keys + np.uint64(step.weight_version * GAMMA % (1 << 64)) if step.weight_version else step.keys
    return list(keys.view(np.int64).tolist())
