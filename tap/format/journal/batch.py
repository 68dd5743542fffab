"""Predicts a step's columns from the steps since the last keyframe. The encoder and the decoder run the same code."""

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.records import SURELY_ALLOWED
from tapreport.tap.format.types import Ints

from .columns import MOST_ENTRIES

# Given a column's name and its prediction, it returns the true values.
Coder = Callable[[str, NDArray[Any]], NDArray[Any]]
_COUNT, _NEXT_POSITION, _NEXT_TOKEN, _GREEDY, _ADAPTER_SLOT = range(5)
_NEW_REQUEST = 1, 0, 0, 0, -1


class BatchModel:
    """Each live request has a number: the lowest that was free when it first ran."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.names: list[str] = []
        self.order: Ints = np.zeros(0, np.int64)  # the numbers that the next batch is expected to have
        self._free: list[int] = []
        self._state = np.zeros((len(_NEW_REQUEST), 0), np.int64)  # by number
        self._prompts: dict[str, NDArray[Any]] = {}  # not fed to the end yet

    def finish(self, reqs: list[str]) -> None:
        for req in reqs:
            self._prompts.pop(req, None)
            if (number := self.numbers.pop(req, None)) is not None:
                heapq.heappush(self._free, number)
                self.order = self.order[self.order != number]

    def admit(self, req: str, tokens: NDArray[Any]) -> None:
        self._prompts[req] = tokens

    def name(self, reqs: list[str]) -> None:
        """Numbers the requests that run for the first time."""
        if not reqs:
            return
        for req in reqs:
            if not self._free:
                self._free.append(len(self.names))
                self.names.append(req)
            self.numbers[req] = number = heapq.heappop(self._free)
            self.names[number] = req
        if len(self.names) > self._state.shape[1]:
            self._state = np.pad(self._state, ((0, 0), (0, len(self.names))))
        numbers = [self.numbers[req] for req in reqs]
        self._state[:, numbers] = np.array(_NEW_REQUEST)[:, None]
        self.order = np.append(self.order, numbers)

    def code(self, coder: Coder, has_samples: bool, has_adapters: bool) -> None:
        """Passes every integer column of a step through `coder`."""

        def column(name: str, predicted: NDArray[Any]) -> NDArray[Any]:
            if len(values := coder(name, predicted)) != len(predicted):
                raise ValueError(f"`{name}` has the wrong length")
            return values

        self.order = order = coder("order", self.order)
        state = self._state.take(order, 1)
        counts = column("counts", state[_COUNT])
        if not 1 <= counts.min(initial=1) <= counts.max(initial=1) <= MOST_ENTRIES >= counts.sum():
            raise ValueError("it names rows outside its batch")
        prefill = column("prefill", np.zeros(len(order), bool)) != 0
        computed = column("device_computed", state[_NEXT_POSITION])
        column("host_computed", computed)
        column("seq_lens", computed + counts)
        ends = counts.cumsum()
        starts = ends - counts
        offsets = (computed - starts).repeat(counts)
        column("positions", offsets + np.arange(len(offsets)))
        column("tokens", self._tokens(state[_NEXT_TOKEN].repeat(counts), prefill, computed, starts, counts))
        if has_adapters:
            state[_ADAPTER_SLOT] = column("adapter_slots", state[_ADAPTER_SLOT].repeat(counts))[starts]
        state[_COUNT], state[_NEXT_POSITION] = np.where(prefill, 1, counts), computed + counts
        if has_samples:
            self._samples(column, state, np.where(prefill, ends - 1, starts), offsets)
        self._state[:, order] = state

    def _tokens(self, tokens: Ints, prefill: NDArray[Any], computed: Ints, starts: Ints, counts: Ints) -> Ints:
        for i in prefill.nonzero()[0].tolist() if self._prompts else ():
            req, done = self.names[self.order[i]], max(int(computed[i]), 0)
            if (prompt := self._prompts.get(req)) is not None:
                chunk = prompt[done : done + counts[i]]
                tokens[starts[i] : starts[i] + len(chunk)] = chunk
                if done + counts[i] >= len(prompt):
                    del self._prompts[req]
        return tokens

    def _samples(self, column: Coder, state: Ints, first_rows: Ints, offsets: Ints) -> None:
        counts = column("num_sampled", np.ones(len(first_rows), np.int64))
        if not 0 <= counts.min(initial=0) <= counts.max(initial=0) <= len(offsets) >= counts.sum():
            raise ValueError("it has more samples than tokens")
        owners = np.arange(len(counts)).repeat(counts)
        rows = column("row", (first_rows - counts.cumsum() + counts)[owners] + np.arange(len(owners)))
        if not 0 <= rows.min(initial=0) <= rows.max(initial=0) < max(len(offsets), 1):
            raise ValueError("it names rows outside its batch")
        sampled = column("sampled", np.zeros(len(rows), np.int64))
        greedy = column("greedy", state[_GREEDY][owners])
        column("argmax", np.where(greedy, sampled, -1))
        column("behind", np.zeros(len(rows), np.int32))
        column("allowed", np.full(len(rows), SURELY_ALLOWED))
        column("returned_checked", column("has_returned", np.zeros(len(rows), bool)))
        # Of a request's several samples, the last is assigned last.
        state[_NEXT_TOKEN, owners], state[_GREEDY, owners] = sampled, greedy
        state[_NEXT_POSITION, owners] = offsets[rows] + rows + 1
