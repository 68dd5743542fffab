"""Twins are rows with one prefix key. In lockstep, they also share a batch and a bit-identical history."""

from collections import defaultdict
from collections.abc import Hashable

from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Hashes


def twins_in(keys: Hashes) -> dict[int, list[int]]:
    """A step's fingerprinted rows by key, in batch order. Unknown keys are left out."""
    groups = defaultdict(list)
    for row, key in enumerate(keys.tolist()):
        if key:
            groups[key].append(row)
    return groups


class LockstepTracker:
    """Remembers each live request's last row, which depends on all of its rows before."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}
        self._step = 0

    def advance(self, step: Step, digests: Hashes) -> list[Hashable]:
        """An id of each fingerprinted row's history. Twins with equal ids are in lockstep."""
        if step.step != self._step + 1 or step.journal:  # whatever happened in between went unseen
            self._last.clear()
        self._step = step.step
        for req in (*step.finished, *(request.req for request in step.admitted)):
            self._last.pop(req, None)
        if not len(step.rows):
            return []
        chunks = list(zip(step.device_computed.tolist(), step.counts.tolist(), step.prefill.tolist(), strict=True))
        reqs, owners = step.reqs, step.row_to_req.tolist()
        history_ids: list[Hashable] = []
        for owner, digest in zip(owners, digests.tolist(), strict=True):
            req, chunk = reqs[owner], chunks[owner]
            # A decode row whose history was not recorded is in lockstep with nothing.
            history_ids.append((self._last.get(req, None if chunk[2] else req), chunk))
            self._last[req] = digest
        return history_ids
