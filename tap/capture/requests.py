"""The live requests, their indices, and what the writer has yet to be told of them."""

from collections.abc import Callable

import numpy as np

from tapreport.tap.format.types import Ints
from tapreport.tap.messages.step import NewRequestInputs


class RequestTable:
    def __init__(self, max_num_reqs: int) -> None:
        self.req_id_to_index: dict[str, int] = {}
        self._free = list(range(max_num_reqs))
        self._batch: tuple[list[str], Ints] | None = None  # the next step mostly has the same requests
        # These two wait for the next step that is recorded.
        self._new: dict[str, NewRequestInputs] = {}
        self._finished: list[str] = []
        self._announced: set[str] = set()

    def allocate(self, req: str) -> int:
        """Guessing which request has ended could raise a false alarm, so a full table is an error."""
        if not self._free:
            raise MemoryError("more requests are live than max_num_reqs: finish_requests was not called for some")
        req_index = self.req_id_to_index[req] = self._free.pop()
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

    def indices(self, reqs: list[str], index_of: Callable[[str], int]) -> Ints:
        """Those of a step's requests."""
        if self._batch is None or self._batch[0] != reqs:
            try:
                indices = np.fromiter(map(self.req_id_to_index.__getitem__, reqs), np.int64, len(reqs))
            except KeyError:
                indices = np.fromiter(map(index_of, reqs), np.int64, len(reqs))
            self._batch = reqs, indices
        return self._batch[1]

    @property
    def has_news(self) -> bool:
        return bool(self._new)

    def take_finished(self) -> list[str]:
        finished, self._finished = self._finished, []
        return finished

    def take_changes(self) -> tuple[list[str], list[NewRequestInputs]]:
        """The requests that have finished and those that are new, since the last call."""
        changes = self._finished, list(self._new.values())
        self._announced.update(self._new)
        self._finished, self._new = [], {}
        return changes
