"""Remembers, on disk, where each prefix was first computed, so that twins meet however far apart they ran."""

import marshal
from collections import OrderedDict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tapreport.analyze.checks.base import Context
from tapreport.analyze.reader.aligned_step import AlignedStep, Places
from tapreport.tap.checks.weight_history import TwinKeys
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Hashes, Ints

_SCHEMA = """
CREATE TABLE firsts (key INTEGER PRIMARY KEY, place);
CREATE TABLE batches (id INTEGER PRIMARY KEY, facts);
"""
_ROW_BITS = 24  # a row's place is its batch's id, and then these
_MOST_WAITING = 1 << 16  # rows. They go to disk in the order of their keys, which touches each page once.
_SIEVE_BYTES = 1 << 24
_MOST_PARAMETERS = 900  # older SQLite builds take 999
_MOST_LOADED_BYTES = 64 << 20  # of earlier steps that were read again
_STEP_BYTES = 1 << 14  # what a step takes beside its fingerprints, roughly


class FirstRow(NamedTuple):
    """The first row that had some prefix."""

    digest: int
    req: str
    step: int
    row: int
    suspect: bool  # its request had split from a twin by then
    doubtful: bool  # its cache may be partly from older weights
    gap_scale: float | None
    places: Places


class _BatchFacts(NamedTuple):
    """The lists have an entry for each row."""

    places: Places
    step: int
    digests: Hashes
    reqs: list[str]
    gap_scales: list[float | None]
    suspect: set[str]
    doubtful: frozenset[str]


class PrefixIndex:
    def __init__(self, context: Context[Step]) -> None:
        self._db, self._streams = context.store.db, context.streams
        self._db.executescript(_SCHEMA)
        self._waiting: dict[int, int] = {}  # as in the table, whose keys are signed
        self._facts = lru_cache(64)(self._load_facts)
        self._sieve: Any = None  # most prefixes are new, and a 0 bit here says so without a query
        self._loaded: OrderedDict[Places, AlignedStep] = OrderedDict()
        self._loaded_bytes = 0

    def lookup(self, keys: Hashes) -> dict[int, FirstRow]:
        """Those of the keys that are here."""
        signed = keys.view(np.int64)
        rows: list[tuple[int, int]] = []
        if self._sieve is not None:
            places, bits = _sieve_bits(signed)
            wanted = signed[self._sieve[places] & bits != 0].tolist()
            for start in range(0, len(wanted), _MOST_PARAMETERS):
                some = wanted[start : start + _MOST_PARAMETERS]
                rows += self._db.execute(f"SELECT * FROM firsts WHERE key IN ({','.join('?' * len(some))})", some)
        rows += [(key, self._waiting[key]) for key in self._waiting.keys() & signed.tolist()]
        return {key % (1 << 64): self._first_row(*divmod(place, 1 << _ROW_BITS)) for key, place in rows}

    def _first_row(self, batch: int, row: int) -> FirstRow:
        own = self._facts(batch)
        req, digest = own.reqs[row], int(own.digests[row])
        return FirstRow(
            digest, req, own.step, row, req in own.suspect, req in own.doubtful, own.gap_scales[row], own.places
        )

    def _load_facts(self, batch: int) -> _BatchFacts:
        (facts,) = self._db.execute("SELECT facts FROM batches WHERE id = ?", (batch,)).fetchone()
        places, step, digests, *rest = marshal.loads(facts)
        return _BatchFacts(places, step, np.frombuffer(digests, np.uint64), *rest)

    def add(
        self, batch: AlignedStep, keys: TwinKeys, rows: Ints, suspect: set[str], gap_scales: dict[str, float]
    ) -> None:
        """`rows` become the first of their keys. `suspect` and `gap_scales` are as in `FirstRow`, by request."""
        if not len(rows):
            return
        reqs, own = batch.reqs, (batch.places, batch.first_rank.step, batch.digests.tobytes())
        facts = *own, reqs, list(map(gap_scales.get, reqs)), suspect.intersection(reqs), keys.doubtful
        number = self._db.execute("INSERT INTO batches (facts) VALUES (?)", (marshal.dumps(facts),)).lastrowid or 0
        signed, places = keys.keys[rows].view(np.int64), rows + (number << _ROW_BITS)
        self._waiting.update(zip(signed.tolist(), places.tolist(), strict=True))
        if len(self._waiting) >= _MOST_WAITING:
            self._flush()

    def _flush(self) -> None:
        keys, places = (np.fromiter(each, np.int64) for each in (self._waiting, self._waiting.values()))
        self._waiting = {}
        if self._sieve is None:
            self._sieve = np.zeros(_SIEVE_BYTES, np.uint8)
        np.bitwise_or.at(self._sieve, *_sieve_bits(keys))
        rows, size = np.stack([keys, places], 1)[np.argsort(keys)].ravel().tolist(), _MOST_PARAMETERS
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            self._db.execute(f"REPLACE INTO firsts VALUES {','.join(['(?,?)'] * (len(some) // 2))}", some)

    def load(self, places: Places) -> AlignedStep:
        """Reads a step again. A request's twin was mostly in the steps around the last one's, so some are kept."""
        if places not in self._loaded:
            steps = {rank: self._streams[rank].reread((segment, at)) for rank, segment, at in places}
            self._loaded[places] = AlignedStep(steps, places)
            self._loaded_bytes += _size(self._loaded[places])
        self._loaded.move_to_end(places)
        while self._loaded_bytes > _MOST_LOADED_BYTES and len(self._loaded) > 2:
            self._loaded_bytes -= _size(self._loaded.popitem(last=False)[1])
        return self._loaded[places]


def _sieve_bits(keys: Any) -> tuple[Any, Any]:
    return (keys >> 3) % _SIEVE_BYTES, (1 << (keys & 7)).astype(np.uint8)


def _size(batch: AlignedStep) -> int:
    return sum(_step_size(step) for step in batch.steps.values())


def _step_size(step: Step) -> int:
    sketches, prompts = step.fingerprints.packed_sketches, sum(len(each.tokens) for each in step.admitted)
    arrays = step.fingerprints.hashes.nbytes + 256 * len(step.reqs) + 40 * (prompts + len(step.tokens))
    return _STEP_BYTES + arrays + (len(sketches) if isinstance(sketches, str) else 0)
