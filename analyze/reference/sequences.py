"""The token sequences that an engine was fed, and the rows of each that a reference has to compute."""

from array import array
from dataclasses import dataclass

import numpy as np

from tapreport.analyze.diff.recording import Recording
from tapreport.tap.format import roles
from tapreport.tap.format.prefix_keys import plain_keys
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Ints


@dataclass(frozen=True)
class Sequence:
    """The last three are positions."""

    tokens: list[int]
    rows: Ints
    with_logits: Ints
    dumped: Ints


class Sequences:
    def __init__(self) -> None:
        self._all: list[array[int]] = []
        self._live: dict[str, array[int]] = {}

    def on_step(self, step: Step) -> None:
        for req in step.finished:
            self._live.pop(req, None)
        for request in step.admitted:
            self._all.append(array("q", request.tokens))
            self._live[request.req] = self._all[-1]
        fed = np.split(step.tokens, step.query_start_loc[1:])
        for req, start, tokens in zip(step.reqs, step.device_computed.tolist(), fed, strict=True):
            if req in self._live and 0 <= start <= len(self._live[req]):
                self._live[req][start : start + len(tokens)] = array("q", tokens.tolist())

    def plan(self, recording: Recording) -> list[Sequence]:
        """Each prefix once. An adapter or media change a row's key, so such rows are in no sequence."""
        rows = recording.rows
        keys, which = np.unique(rows["key"], return_inverse=True)
        dumped = np.isin(rows["step"], [step for step, _ in recording.dumps])
        has_logits, has_dump = (np.bincount(which, flags, len(keys)) > 0 for flags in (rows["argmax"] >= 0, dumped))
        for name in (each.name for each in recording.shard_map.checkpoints if each.role == roles.LOGITS):
            has_logits[which[recording.cells(np.arange(len(rows)), [name])["hash"][:, 0] != 0]] = True
        waiting, planned = np.ones(len(keys), bool), []
        for tokens in sorted(self._all, key=len, reverse=True) if len(keys) else ():
            own = plain_keys(np.array(tokens, np.int64))
            at = np.searchsorted(keys, own).clip(max=len(keys) - 1)
            if len(wanted := np.flatnonzero((keys[at] == own) & waiting[at])):
                waiting[at[wanted]] = False
                subsets = wanted[has_logits[at[wanted]]], wanted[has_dump[at[wanted]]]
                planned.append(Sequence(tokens[: wanted[-1] + 1].tolist(), wanted, *subsets))
        return planned
