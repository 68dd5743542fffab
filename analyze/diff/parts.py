"""Cuts a long run into parts of whole requests, so that the memory of a diff does not grow with the run."""

import sqlite3
from collections.abc import Iterator

import numpy as np

from tapreport.tap.format.types import Ints

from .align import Alignment
from .recording import Recording

_MOST_CELLS = 1 << 21  # a part's rows times its checkpoints
_MOST_ROWS = 1 << 17
_INDEXED_AT_ONCE = 1 << 15
_ROW_BITS = 44


def aligned_parts(good: Recording, bad: Recording) -> Iterator[Alignment]:
    """Each has some of the bad run's requests, and the good run's rows that they may pair with."""
    partners = _Partners(good)
    for numbers in _by_request(bad):
        part = bad.part(numbers)
        yield Alignment.of(good.part(partners.of(part)), part)


def _by_request(recording: Recording) -> Iterator[Ints]:
    """The numbers of each part's rows. The parts are of about one size."""
    total, requests = len(recording.all_rows), len(recording.store.requests) + 1
    most = min(_MOST_ROWS, _MOST_CELLS // max(len(recording.shard_map.checkpoints), 1)) or 1
    if (parts := -(-total // most)) <= 1:
        yield np.arange(total)
        return
    counts = np.zeros(requests, np.int64)
    for _, rows in recording.all_rows.chunks():
        np.add.at(counts, rows["req"], 1)
    part_of = (counts.cumsum() - counts // 2) * parts // (total + 1)
    starts, ends = np.full(parts, total), np.zeros(parts, np.int64)
    for first, rows in recording.all_rows.chunks():
        present = np.unique(part_of[rows["req"]])
        starts[present], ends[present] = np.minimum(starts[present], first), first + len(rows)
    for part in np.flatnonzero(ends).tolist():
        chunks = recording.all_rows.chunks(int(starts[part]), int(ends[part]))
        yield np.concatenate([first + np.flatnonzero(part_of[rows["req"]] == part) for first, rows in chunks])


class _Partners:
    """On disk: for each key and count of weight updates, the row that `partners_in` would choose."""

    def __init__(self, good: Recording) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE rows (key, weights, row); CREATE TABLE wanted (key)"
        )
        for start in range(0, len(good.all_rows), _INDEXED_AT_ONCE):
            numbers = np.arange(start, min(start + _INDEXED_AT_ONCE, len(good.all_rows)))
            rows = good.part(numbers).rows
            ranked = ((rows["argmax"] < 0) << 62) | (rows["view"] << _ROW_BITS) | numbers
            columns = rows["key"].astype(np.int64).tolist(), rows["weights"].tolist(), ranked.tolist()
            self._db.executemany("INSERT INTO rows VALUES (?, ?, ?)", zip(*columns, strict=True))
        self._db.executescript("""
            CREATE TABLE best (key, weights, row, PRIMARY KEY (key, weights)) WITHOUT ROWID;
            INSERT INTO best SELECT key, weights, min(row) FROM rows WHERE key GROUP BY key, weights;
            DROP TABLE rows;
        """)

    def of(self, bad: Recording) -> Ints:
        self._db.execute("DELETE FROM wanted")
        self._db.executemany("INSERT INTO wanted VALUES (?)", zip(np.unique(bad.rows["key"].astype(np.int64)).tolist()))
        found = self._db.execute("SELECT row FROM wanted CROSS JOIN best USING (key)")
        return np.sort(np.fromiter((row for (row,) in found), np.int64) % (1 << _ROW_BITS))
