"""Tells the scoring kernel which token and which temperature belong to each row of logits."""

import numpy as np
from torch import Tensor

from tapreport.tap.format.records import NewRequest
from tapreport.tap.messages.step import Batch

from .step_buffer import StepBuffer


class ScorePlanner:
    """The temperatures are the requests' own, and not the copies that the sampler reads on the device."""

    def __init__(self, buffer: StepBuffer, max_num_reqs: int) -> None:
        self._buffer = buffer
        self._temperatures = np.ones(max_num_reqs, np.float32)
        self._last: tuple[object, Tensor] | None = None  # it holds while the same requests decode

    def add_request(self, req_index: int, request: NewRequest) -> None:
        self._temperatures[req_index], self._last = request.sampling.get("temperature") or 1, None

    def plan(self, batch: Batch, most_tokens: int) -> Tensor:
        """For sampled tokens that are laid out as [requests, most_tokens]."""
        key = most_tokens, batch.req_indices.tobytes(), batch.num_logits.tobytes()
        if self._last is None or self._last[0] != key:
            owners = np.arange(len(batch.reqs)).repeat(batch.num_logits)
            nth = np.arange(len(owners)) - (batch.num_logits.cumsum() - batch.num_logits)[owners]
            columns = (
                owners * most_tokens + nth.clip(max=most_tokens - 1),
                self._temperatures[batch.req_indices[owners]],
            )
            self._last = key, self._buffer.upload(np.stack(columns, 1).astype(np.float32))
        return self._last[1]
