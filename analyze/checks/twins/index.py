"""Remembers, on disk, where each prefix was first computed, so that twins meet however far apart they ran."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import orjson

from tapreport.analyze.checks.base import Context
from tapreport.analyze.reader.aligned_step import AlignedStep, Places
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Hashes

_SCHEMA = """
CREATE TABLE firsts (key INTEGER PRIMARY KEY, digest, req, step, row, suspect, doubtful, gap_scale, batch);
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
    doubtful: bool  # its cache may be partly from older weights
    gap_scale: float | None
    batch: int


class PrefixIndex:
    def __init__(self, context: Context[Step]) -> None:
        self._db, self._streams = context.store.db, context.streams
        self._db.executescript(_SCHEMA)
        self._sieve = bytearray(_SIEVE)  # most prefixes are new, and a 0 here says so without a query
        self.load = lru_cache(8)(self._load)

    def lookup(self, keys: Hashes) -> dict[int, FirstRow]:
        """Those of the keys that are here."""
        both = zip(keys.view(np.int64).tolist(), keys.tolist(), strict=True)  # the database wants them signed
        known = {signed: key for signed, key in both if self._sieve[signed % _SIEVE]}
        wanted, found = list(known), {}
        for start in range(0, len(wanted), _MOST_PARAMETERS):
            some = wanted[start : start + _MOST_PARAMETERS]
            query = f"SELECT * FROM firsts WHERE key IN ({','.join('?' * len(some))})"
            for key, digest, *rest in self._db.execute(query, some):
                found[known[key]] = FirstRow(digest % (1 << 64), *rest)
        return found

    def add(self, batch: AlignedStep, keys: Hashes, rows: list[tuple[int, bool, bool, float]]) -> None:
        """`rows` are a `FirstRow`'s `row`, `suspect`, `doubtful` and `gap_scale`, for keys that are not here yet."""
        if not rows:
            return
        number = self._db.execute("INSERT INTO batches (places) VALUES (?)", (orjson.dumps(batch.places),)).lastrowid
        signed, digests = keys.view(np.int64).tolist(), batch.digests.view(np.int64).tolist()
        reqs, step = batch.reqs, batch.first_rank.step
        for row, *_ in rows:
            self._sieve[signed[row] % _SIEVE] = 1
        self._db.executemany(
            "INSERT INTO firsts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [(signed[own[0]], digests[own[0]], reqs[own[0]], step, *own, number) for own in rows],
        )

    def batch_of(self, first: FirstRow) -> AlignedStep:
        (places,) = self._db.execute("SELECT places FROM batches WHERE id = ?", (first.batch,)).fetchone()
        return self.load(tuple(map(tuple, orjson.loads(places))))

    def _load(self, places: Places) -> AlignedStep:
        return AlignedStep({rank: self._streams[rank].reread((segment, at)) for rank, segment, at in places}, places)
