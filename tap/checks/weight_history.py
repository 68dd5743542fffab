"""Which weights each request's cache was computed with. Rows are twins only if that is the same."""

from typing import NamedTuple

import numpy as np

from tapreport.tap.format.hashing import GAMMA
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Hashes


class TwinKeys(NamedTuple):
    keys: Hashes  # for each fingerprinted row: its prefix key, mixed with its weights' history. 0 is unknown.
    mixed: frozenset[str] = frozenset()  # the requests whose cache is known to be partly from older weights
    doubtful: frozenset[str] = frozenset()  # those for which its history is not fully known


class _History(NamedTuple):
    version: int  # of its last step
    mark: int  # 0 if all of its cache is from those weights
    doubtful: bool


class WeightHistory:
    def __init__(self) -> None:
        self._live: dict[str, _History] = {}  # those that are not here have run on the first weights alone
        self._last_mixed = 0  # the last version at which a request had a mixed cache
        self._saw_first_weights = False
        self._version, self._current = 0, set[str]()  # the requests that have had a step on that version

    def advance(self, step: Step) -> TwinKeys:
        if not (version := step.weight_version):
            self._saw_first_weights = True
            return TwinKeys(step.keys)
        for req in step.finished:
            self._live.pop(req, None)
            self._current.discard(req)
        self._admit(step)
        if version != self._version:
            self._version, self._current = version, set()
        if not self._current.issuperset(step.reqs):
            self._catch_up(step)
        if not len(step.rows):
            return TwinKeys(step.keys)
        histories = [self._live[req] for req in step.reqs]
        salts = np.array([(own.mark + version * GAMMA) % 2**64 for own in histories], np.uint64)
        return TwinKeys(
            np.where(step.keys == 0, step.keys, step.keys + salts[step.row_to_req]),
            frozenset(req for req, own in zip(step.reqs, histories, strict=True) if own.mark),
            frozenset(req for req, own in zip(step.reqs, histories, strict=True) if own.doubtful),
        )

    def _catch_up(self, step: Step) -> None:
        version, saw_first = step.weight_version, self._saw_first_weights
        for req, computed in zip(step.reqs, step.device_computed.tolist(), strict=True):
            if req in self._current:
                continue
            own = self._live.get(req) or _History(0 if saw_first else version, 0, not saw_first)
            if own.version != version:
                own = _History(version, hash((own.version, own.mark, computed)), own.doubtful)
            if own.mark:
                self._last_mixed = version
            self._live[req] = own
            self._current.add(req)

    def _admit(self, step: Step) -> None:
        """A hit may also be on blocks that a request with a mixed cache wrote, or on ones of unknown age."""
        events = step.audit.events if step.audit else []
        old = {each.req: each.detail for each in events if each.kind == "old_weights_prefix"}
        unsure = step.audit is None or step.audit.counts.foreign > 0 or self._last_mixed == step.weight_version
        for new in step.admitted:
            self._current.discard(new.req)
            mark = hash((repr(old[new.req].get("weights")), repr(old[new.req].get("rows")))) if new.req in old else 0
            self._live[new.req] = _History(step.weight_version, mark, new.cached > 0 and (unsure or new.req in old))
