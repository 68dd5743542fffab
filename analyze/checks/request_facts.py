"""What a report says of a request beside its tokens: its settings, its prefix hit, and what shared its batches."""

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.store import ResultStore
from tapreport.analyze.result.timelines import Neighbour, RequestFacts
from tapreport.tap.format.records import Step

from .base import Context


class RequestFactsLog:
    def __init__(self, store: ResultStore, has_neighbours: bool) -> None:
        self._db, self._clock, self._requests = store.db, store.clock, store.requests
        self._has_neighbours = has_neighbours
        self._db.executescript("""
            CREATE TABLE shared_batches (id INTEGER PRIMARY KEY, steps, requests);
            CREATE TABLE batch_spans (request INTEGER PRIMARY KEY, first, last);
        """)
        self._last: tuple[list[str], int] = [], 0  # a batch's requests, and its id

    def on_step(self, context: Context[Step], group: StepGroup[Step]) -> None:
        """Keeps the batches that hold a chosen request."""
        rank, step = next(iter(group.records.items()))
        if not self._has_neighbours or not (wanted := context.wanted(step)).any():
            return
        if step.reqs == self._last[0]:
            self._db.execute("UPDATE shared_batches SET steps = steps + 1 WHERE id = ?", self._last[1:])
            return
        numbers = self._requests.numbers(step.reqs, rank, group.step)
        added = self._db.execute("INSERT INTO shared_batches (steps, requests) VALUES (1, ?)", (numbers.tobytes(),))
        self._last = step.reqs[:], added.lastrowid or 0
        query = "INSERT INTO batch_spans VALUES (?1, ?2, ?2) ON CONFLICT (request) DO UPDATE SET last = ?2"
        self._db.executemany(query, ((number, added.lastrowid) for number in numbers[wanted].tolist()))

    def of(self, req: str) -> RequestFacts:
        own, new = self._requests.find(req), self._requests.admission(req)
        time = self._clock.time_of(own.rank, own.step)
        neighbours = self._neighbours(own.number) if self._has_neighbours else None
        if new is None:
            return RequestFacts(time, None, None, None, neighbours)
        return RequestFacts(time, new.sampling, new.adapter, new.cached, neighbours)

    def _neighbours(self, number: int) -> list[Neighbour] | None:
        query = (
            "SELECT steps, requests FROM batch_spans, shared_batches WHERE request = ? AND id BETWEEN first AND last"
        )
        batches = [(steps, np.frombuffer(data, np.int64)) for steps, data in self._db.execute(query, (number,))]
        if not (batches := [(steps, members) for steps, members in batches if number in members]):
            return None
        steps, members = zip(*batches, strict=True)
        others, which = np.unique(np.concatenate(members), return_inverse=True)
        shared = np.bincount(which, np.repeat(steps, list(map(len, members)))).astype(np.int64)
        order = np.argsort(-shared, kind="stable")
        closest = zip(others[order].tolist(), shared[order].tolist(), strict=True)
        return [Neighbour(self._requests.by_number(other).req, steps) for other, steps in closest if other != number]
