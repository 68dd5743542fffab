"""When each step of a run happened."""

import sqlite3
from collections.abc import Sequence
from functools import lru_cache


class StepClock:
    def __init__(self, db: sqlite3.Connection, replicas: Sequence[Sequence[int]], started: float) -> None:
        """Each of `replicas`, a list of ranks, counts its own steps."""
        self._db, self._started = db, started
        db.execute("CREATE TABLE step_times (replica, step, time, PRIMARY KEY (replica, step)) WITHOUT ROWID")
        self._replicas = {rank: replica for replica, ranks in enumerate(replicas) for rank in ranks}
        self._find = lru_cache(8)(self._query)

    def add(self, rank: int, step: int, time: float) -> None:
        self._db.execute("INSERT OR IGNORE INTO step_times VALUES (?, ?, ?)", (self._replicas.get(rank, 0), step, time))
        self._find.cache_clear()

    def time_of(self, rank: int | None, step: int | None) -> float | None:
        """A step without a record gets the time of the next that has one, or of the last. No step: the run's start."""
        if step is None and self._started:
            return self._started
        return self._find(self._replicas.get(rank or 0, 0), step or 0) or self._started or None

    def _query(self, replica: int, step: int) -> float | None:
        for rest in ("step >= ? ORDER BY step", "step < ? ORDER BY step DESC"):
            query = f"SELECT time FROM step_times WHERE replica = ? AND {rest} LIMIT 1"
            if found := self._db.execute(query, (replica, step)).fetchone():
                return float(found[0] or 0)
        return None
