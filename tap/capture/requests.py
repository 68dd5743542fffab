"""The live requests, their indices, and what the writer has yet to be told of them."""

import numpy as np

from tapreport.tap.format.types import Ints
from tapreport.tap.messages.step import NewRequestInputs


class RequestTable:
    def __init__(self, max_num_reqs: int) -> None:
        self.req_id_to_index: dict[str, int] = {}
        self._free = list(range(max_num_reqs))
        self._last_steps = np.zeros(max_num_reqs, np.int64)
        self._batch: tuple[list[str], Ints] | None = None  # the next step mostly has the same requests
        # These two wait for a step that reaches the writer.
        self._new: dict[str, NewRequestInputs] = {}
        self._finished: list[str] = []
        self._announced: set[str] = set()

    def stalest_if_full(self) -> str | None:
        """A full table means that a request ended unseen. It is the one that has not run for longest."""
        if self._free:
            return None
        return min(self.req_id_to_index, key=lambda req: self._last_steps[self.req_id_to_index[req]])

    def allocate(self, req: str, step: int) -> int:
        req_index = self.req_id_to_index[req] = self._free.pop()
        self._last_steps[req_index] = step
        return req_index

    def announce(self, new: NewRequestInputs) -> None:
        self._new[new.request.req] = new

    def finish(self, req: str) -> None:
        if (req_index := self.req_id_to_index.pop(req, None)) is not None:
            self._free.append(req_index)
            self._batch = None
        self._new.pop(req, None)
        if req in self._announced:
            self._announced.remove(req)
            self._finished.append(req)

    def indices(self, reqs: list[str], step: int) -> Ints | None:
        """Those of a step's requests, or None if one has no index."""
        if self._batch is None or self._batch[0] != reqs:
            try:
                self._batch = reqs, np.array([self.req_id_to_index[req] for req in reqs], np.int64)
            except KeyError:
                return None
        self._last_steps[self._batch[1]] = step
        return self._batch[1]

    def take_changes(self) -> tuple[list[str], list[NewRequestInputs]]:
        """The requests that have finished and those that are new, since the last call."""
        changes = self._finished, list(self._new.values())
        self._announced.update(self._new)
        self._finished, self._new = [], {}
        return changes
