"""Serves the small decoder as vLLM would: with fixed input buffers, graphs for decode batches, and no host sync."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tapreport.hooks.common import op
from tapreport.tap.recorder import Gather, Limits

from .decoder import (
    BLOCK_SIZE,
    KV_GROUP,
    LAYERS,
    MAX_BLOCKS_PER_REQ,
    VOCAB_SIZE,
    ForwardInputs,
    PagedDecoder,
    checkpoints,
)
from .recording import DeviceInputs, RecorderDriver, Schedule, settings_for
from .runtime import Runtime
from .scheduler import GRAPH_SIZES, PROMPT_LEN, TOP_K, TRAFFIC, RunningRequest

_MAX_NUM_REQS = max(GRAPH_SIZES)
_MAX_NUM_TOKENS = _MAX_NUM_REQS * PROMPT_LEN


class StepOutputs(NamedTuple):
    logits: Tensor  # [requests, vocabulary]
    processed: Tensor
    sampled: Tensor  # [requests, 1]
    logprobs: Tensor


class FaultSite(NamedTuple):
    """What a fault may change before the forward pass."""

    decoder: PagedDecoder
    inputs: ForwardInputs
    row: int  # the victim's, in the batch
    victim: RunningRequest


@dataclass(frozen=True)
class PlantedFault:
    """It strikes once, in the step that decodes `position`. The recorder is not told."""

    name: str
    req: str
    position: int
    kind: str  # of the finding that it must cause
    light_checkpoint: str | None = None  # where that finding must be
    deep_checkpoint: str | None = None
    before_forward: Callable[[FaultSite], object] | None = None
    after_sampling: Callable[[StepOutputs, int], object] | None = None  # it is given the victim's row


class DecoderEngine:
    """Call `prepare`, then `execute`, in inference mode."""

    def __init__(
        self, runtime: Runtime, decoder: PagedDecoder, driver: RecorderDriver | None, faults: Sequence[PlantedFault]
    ) -> None:
        self._runtime, self._decoder, self._driver, self._faults = runtime, decoder, driver, faults
        zeros = partial(torch.zeros, dtype=torch.int32, device=runtime.device)
        self._buffers = ForwardInputs(
            input_ids=zeros(_MAX_NUM_TOKENS),
            positions=zeros(_MAX_NUM_TOKENS, dtype=torch.int64),
            slots=zeros(_MAX_NUM_TOKENS, dtype=torch.int64) - 1,
            mlp_gains=zeros(_MAX_NUM_TOKENS, LAYERS, dtype=torch.bfloat16) + 1,
            seq_lens=zeros(_MAX_NUM_REQS),
            kv_table=zeros(_MAX_NUM_REQS, MAX_BLOCKS_PER_REQ),
            state_table=zeros(_MAX_NUM_REQS, 1),
        )
        # These are by a request's place in TRAFFIC.
        self._last_sampled, self._num_computed = zeros(len(TRAFFIC)), zeros(len(TRAFFIC))
        self._num_sampled = zeros(_MAX_NUM_REQS) + 1
        self._graphs = {size: runtime.capture(partial(decoder.forward, self._inputs(size, 1))) for size in GRAPH_SIZES}

    def prepare(self, schedule: Schedule, batch: list[RunningRequest]) -> None:
        upload, self._schedule = self._runtime.upload, schedule
        query_len, self._is_prefill = int(schedule.num_scheduled_tokens[0]), bool(schedule.is_prefilling[0])
        self._step_inputs = inputs = self._inputs(schedule.num_tokens_after_padding // query_len, query_len)
        self._indices = upload(np.array([TRAFFIC.index(each.request) for each in batch]))
        self._fill(inputs, batch, query_len)
        if self._is_prefill:
            inputs.input_ids.copy_(upload(np.array([each.request.tokens for each in batch]).ravel()))
            self._num_computed.index_fill_(0, self._indices, 0)
        else:
            inputs.input_ids[: len(batch)].copy_(self._last_sampled.index_select(0, self._indices))

        temperatures = np.array([[each.request.temperature] for each in batch], np.float32)
        noise = np.random.default_rng(schedule.num_computed_tokens).gumbel(size=(len(batch), VOCAB_SIZE))
        self._temperatures = upload(np.where(temperatures > 0, temperatures, np.float32(1)))
        self._noise = upload((noise * (temperatures > 0)).astype(np.float32))

        rows = {(each.req, each.computed): row for row, each in enumerate(batch)}
        self._due = [(f, rows[f.req, f.position]) for f in self._faults if (f.req, f.position) in rows]
        for fault, row in self._due:
            if fault.before_forward:
                fault.before_forward(FaultSite(self._decoder, inputs, row, batch[row]))

    def execute(self) -> StepOutputs:
        """Every call to the recorder is made here."""
        schedule, inputs, indices, driver = self._schedule, self._step_inputs, self._indices, self._driver
        reqs, query_len = len(schedule.reqs), int(schedule.num_scheduled_tokens[0])
        shown = DeviceInputs(
            input_ids=inputs.input_ids,
            positions=inputs.positions,
            seq_lens=inputs.seq_lens,
            num_computed_tokens=Gather(self._num_computed, indices),
            block_tables=[inputs.kv_table, inputs.state_table],
            slot_mappings={KV_GROUP: inputs.slots},
        )
        if driver:
            driver.before_forward(schedule, shown)
        hidden_states = self._decoder.forward(inputs) if self._is_prefill else self._graphs[len(inputs.seq_lens)]()
        if driver:
            driver.after_forward(shown, hidden_states)
        outputs = self._sample(self._decoder.compute_logits(hidden_states[query_len - 1 :: query_len][:reqs]))
        if driver:
            driver.after_sampling(*outputs, self._num_sampled[:reqs])
        self._last_sampled.index_copy_(0, indices, outputs.sampled[:, 0].int())
        self._num_computed.index_copy_(0, indices, inputs.seq_lens[:reqs])
        return outputs

    def finish(self) -> None:
        """After the traffic's last step."""
        if self._driver:
            self._driver.recorder.finish_requests(self._schedule.reqs)

    def _inputs(self, reqs: int, query_len: int) -> ForwardInputs:
        buffers, tokens = self._buffers, reqs * query_len
        by_token = buffers.input_ids, buffers.positions, buffers.slots, buffers.mlp_gains
        by_request = buffers.seq_lens, buffers.kv_table, buffers.state_table
        return ForwardInputs(*(each[:tokens] for each in by_token), *(each[:reqs] for each in by_request))

    def _fill(self, inputs: ForwardInputs, batch: list[RunningRequest], query_len: int) -> None:
        size = len(inputs.seq_lens)
        positions, slots = np.zeros((size, query_len), np.int64), np.full((size, query_len), -1)
        seq_lens, kv_table, state_table = (np.zeros(shape, np.int32) for shape in (size, inputs.kv_table.shape, size))
        for row, each in enumerate(batch):
            seq_lens[row], state_table[row] = each.computed + query_len, each.state_block
            kv_table[row, : len(each.kv_blocks)] = each.kv_blocks
            positions[row] = each.computed + np.arange(query_len)
            slots[row] = kv_table[row, positions[row] // BLOCK_SIZE] * BLOCK_SIZE + positions[row] % BLOCK_SIZE
        buffers = inputs.positions, inputs.slots, inputs.seq_lens, inputs.kv_table, inputs.state_table
        arrays: list[NDArray[Any]] = [positions, slots, seq_lens, kv_table, state_table]
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.copy_(self._runtime.upload(array).view(buffer.shape))
        inputs.mlp_gains.fill_(1)

    def _sample(self, logits: Tensor) -> StepOutputs:
        processed = logits.float() / self._temperatures
        processed = processed.masked_fill(processed < processed.topk(TOP_K).values[:, -1:], -torch.inf)
        sampled = (processed + self._noise).argmax(1, keepdim=True)
        outputs = StepOutputs(logits, processed, sampled, logits.float().log_softmax(1).gather(1, sampled))
        for fault, row in self._due:
            if fault.after_sampling:
                fault.after_sampling(outputs, row)
        return outputs


@contextmanager
def tapped_engine(
    runtime: Runtime, level: str, folder: Path, faults: Sequence[PlantedFault] = ()
) -> Iterator[DecoderEngine]:
    """In vLLM's order: the recorder's warm-up, the graphs, and then the writer. On leaving, the tap is complete."""
    deep, limits = level == "deep", Limits(_MAX_NUM_REQS, _MAX_NUM_TOKENS)
    decoder = PagedDecoder(runtime.device, op.take if deep else None)
    driver = RecorderDriver(settings_for(level, folder), "selftest", checkpoints(deep), limits, runtime.device)
    with ExitStack() as stack:
        stack.callback(driver.recorder.close)
        stack.callback(op.direct_to, None)
        op.prepare(runtime.device)
        op.direct_to(driver.recorder)
        driver.warm_up(decoder.cache_groups())
        engine = DecoderEngine(runtime, decoder, driver, faults)
        driver.arm()
        yield engine
        driver.recorder.drain()
