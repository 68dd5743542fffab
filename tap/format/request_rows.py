"""Keeps a row of numbers for each live request, so that a step needs no Python for each."""

from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .types import Ints


class RequestRows:
    def __init__(self, blank: NDArray[Any]) -> None:
        """`blank` is a new request's row."""
        self.rows = np.empty((0, *blank.shape), blank.dtype)
        self._blank = blank
        self._places: dict[str, int] = {}
        self._free: list[int] = []
        self._batch: tuple[list[str], Ints] | None = None  # the next step mostly has the same requests

    def forget(self, reqs: list[str]) -> None:
        for req in reqs:
            if (place := self._places.pop(req, None)) is not None:
                self._free.append(place)
                self._batch = None

    def clear(self) -> None:
        self.rows[:] = self._blank

    def find(self, req: str) -> int | None:
        return self._places.get(req)

    def place(self, req: str) -> int:
        """This may replace `rows`."""
        if (place := self._places.get(req)) is None:
            if not self._free:
                self._free = list(range(2 * len(self.rows), len(self.rows) - 1, -1))
                self.rows = np.resize(self.rows, (2 * len(self.rows) + 1, *self._blank.shape))
            place = self._places[req] = self._free.pop()
            self.rows[place] = self._blank
        return place

    def places(self, reqs: list[str]) -> Ints:
        """This may replace `rows`."""
        if self._batch is None or (self._batch[0] is not reqs and self._batch[0] != reqs):
            places = np.fromiter(map(self._places.get, reqs, repeat(-1)), np.int64, len(reqs))
            for at in (places < 0).nonzero()[0].tolist():
                places[at] = self.place(reqs[at])
            self._batch = reqs, places
        return self._batch[1]
