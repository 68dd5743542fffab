"""All that an engine adapter calls. docs/development.md says in which order.

Call it from the engine's thread, through `Recorder.guarded`. Nothing in a step waits for the device or the disk.
"""

import atexit
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ParamSpec

import torch
from msgspec import Struct
from torch import Tensor

from .capture.cache_reader import CacheGroup, CacheReader
from .capture.requests import RequestTable
from .capture.ring import CannotPinError
from .capture.row_selector import RowSelector
from .capture.score_plan import ScorePlanner
from .capture.step_buffer import Gather, Limits, StepBuffer
from .capture.weights import NamedTensor, PendingWeights
from .format.records import LOST_AUDIT, LOST_STEP, LOST_WEIGHTS, Header, NewRequest
from .format.types import Flags, Ints
from .format.weights import WeightsRecord
from .kernels import NoKernelsError, kernels_for
from .kernels.descs import copies_asynchronously, examples
from .messages.audit import AuditInputs, AuditMessage
from .messages.block_tables import Blocks, RequestBlocks
from .messages.errors import error_text
from .messages.protocol import AdapterMessage, EndMessage, SettingsMessage, WeightsMessage
from .messages.ring import Bytes
from .messages.shared import CAN_SHARE
from .messages.step import (
    Batch,
    BatchMessage,
    LostStepMessage,
    NewRequestInputs,
    RowSelection,
    StepMessage,
    StepTensors,
)
from .sender import Sender
from .settings import Settings
from .writer.alerts import announce
from .writer.folder import prepare_folder
from .writer.segments import write_refusal

__all__ = [
    "CacheGroup",
    "CannotPinError",
    "Gather",
    "Limits",
    "NamedTensor",
    "NoKernelsError",
    "Recorder",
    "announce",
    "prepare_folder",
    "write_refusal",
]

_RING_FULL = "the ring was full: the writer could not keep up"

P = ParamSpec("P")


class _OpenStep(Struct):
    batch: Batch
    selection: RowSelection
    tensors: StepTensors
    logits: Tensor | None = None  # until their tokens are scored


def _bytes_of(tensor: Tensor) -> Bytes:
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy()


class Recorder:
    def __init__(
        self,
        settings: Settings,
        header: Header,
        limits: Limits,
        device: torch.device,
        log: logging.Logger,
        *,
        may_wait: bool = False,
    ) -> None:
        """Allocates every buffer. Raises NoKernelsError or CannotPinError if it would have to wait for the device.

        A recorder that `may_wait` does wait, for the device and for the disk: its writer runs in the caller's thread.
        """
        self._settings, self._device = settings, device
        self._kernels = kernels_for(device.type, may_wait)
        self._buffer = StepBuffer(
            settings, header.checkpoints, limits, device, self._kernels, CAN_SHARE and not may_wait
        )
        self._requests = RequestTable(limits.max_num_reqs)
        self._selector = RowSelector(settings, limits.max_num_reqs, limits.decode_query_len)
        self._caches = CacheReader(self._buffer, limits, settings.audit_bytes(device.type), settings.reads_all_states)
        self._scores = ScorePlanner(self._buffer, limits.max_num_reqs)
        self._sender = Sender(self._buffer.numbers, self._buffer.vectors, log)
        self._open: _OpenStep | None = None
        self._crashed: set[str] = set()  # live requests
        self._step = self._weight_version = 0

    # Starting and stopping

    def warm_up(self, dtypes: set[torch.dtype]) -> None:
        """Compiles the kernels for the bound caches, and for activations in `dtypes`."""
        self._buffer.warm_up(self._caches.desc_tables, dtypes)

    def warm_up_weights(self, weights: Iterable[Tensor]) -> None:
        """Compiles the kernels for these weights' dtypes."""
        dtypes = {torch.uint8, *(tensor.dtype for tensor in weights)}
        PendingWeights([NamedTensor("", row) for each in dtypes for row in examples(each, self._device)], self._device)

    def arm(self, header: Header) -> Path:
        """Starts the writer and the recording, and returns the tap's first file. Raises if the writer cannot start."""
        path = self._sender.arm(self._settings, replace(header, kernels=self._kernels.BACKEND))
        atexit.register(self.close)
        return path

    def drain(self) -> None:
        """Waits until every step that has ended is written. A server never calls this."""
        self._sender.drain()

    def close(self) -> None:
        self.guarded(LOST_STEP, self.end_step)()
        self.guarded(LOST_AUDIT, self._final_audit, in_step=False)(None)
        self._caches.unbind()
        atexit.unregister(self.close)
        self._sender.close(self._step)

    # Errors

    def guarded(self, lost: str, action: Callable[P, object], *, in_step: bool = True) -> Callable[P, None]:
        """`action`, run only in a recorded step, or else only while armed. An error in it is recorded, not raised."""

        def attempt(*args: P.args, **kwargs: P.kwargs) -> None:
            if not (self._open if in_step else self._sender.is_armed):
                return
            try:
                if torch.is_inference_mode_enabled():
                    action(*args, **kwargs)
                else:
                    with torch.inference_mode():
                        action(*args, **kwargs)
            except Exception as error:
                self.record_error(lost, error)

        return attempt

    def record_error(self, lost: str, error: str | BaseException) -> None:
        """`lost` says what the tap lacks because of it."""
        if lost == LOST_STEP:
            self._open = None
        self._sender.record_error(self._step, lost, error)

    def engine_failed(self, error: Exception) -> None:
        """The step's buffers are half written, so only its batch and the error are kept.

        An engine may have queued further steps, which find the live requests half updated. So nothing is recorded
        until those have ended.
        """
        self._open = None
        if self._is_recording:
            if self._requests.has_news:  # it failed before `record_batch`
                self._send_requests(None)
            self._sender.send(EndMessage(self._step, error_text(error)))
        self._crashed = set(self._requests.req_id_to_index)

    # Requests and their blocks

    def add_request(self, request: NewRequest, prompt_embeds: Tensor | None = None, whole_prompt: bool = False) -> None:
        """Again after a preemption. `whole_prompt` says that a row may depend on later tokens of the prompt."""
        req_index = self._index_of(request.req)
        self._selector.add_request(req_index, request.req, request.tokens[: request.prompt_len])
        self._scores.add_request(req_index, request)
        embeds = None if prompt_embeds is None else _bytes_of(prompt_embeds)
        self._requests.announce(NewRequestInputs(request, embeds, whole_prompt))

    def finish_requests(self, reqs: Sequence[str]) -> None:
        """Before every step, with the requests that ended or were preempted, before their blocks are used again.

        Their cache rows get a final audit, and so do rows that have left a sliding window.
        """
        try:
            self._final_audit(reqs)
        except Exception as error:
            self.record_error(LOST_AUDIT, error)
        for req in reqs:
            self._caches.release(req)
            self._requests.finish(req)
            self._crashed.discard(req)
        if reqs and not self._requests.req_id_to_index:  # an engine that is killed now cuts nobody off
            self._sender.send(BatchMessage(self._step, self._requests.take_finished(), [], None, 0))

    def update_blocks(self, req: str, block_ids: Blocks, *, num_computed_tokens: int | None = None) -> None:
        """Appends blocks to a request's table, for each cache group. The lists become the recorder's.

        With `num_computed_tokens`, they are its whole table instead, and hold that many tokens already. That is how a
        new request gets its blocks, and how a live one swaps its own for shared ones.
        """
        if num_computed_tokens is None:
            self._caches.append_blocks(req, block_ids)
        else:
            self._caches.replace_blocks(RequestBlocks(self._index_of(req), req, num_computed_tokens, block_ids))

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        """The engine copies each pair's first block to its second, before this step's forward pass."""
        self._caches.copy_blocks(pairs)

    def bind_caches(
        self, groups: dict[int, CacheGroup], *, loads_blocks: bool = False, shared_pool: bool = False
    ) -> None:
        """Again whenever the caches move. The last two arguments are those of `CacheLayout`."""
        self._caches.bind(groups, loads_blocks, shared_pool)

    def unbind_caches(self) -> None:
        """Their memory may be unmapped or freed from now on."""
        self._caches.unbind()

    def pause_cache_reads(self, *, audit: bool = True) -> None:
        """The caches may be unmapped or emptied from now on, and are read again only in the next step.

        Requests may end before that, so their final audit is now, and this waits for it. Without `audit`, their rows
        count as not re-checked, and any thread may call this.
        """
        if not self._caches.is_readable:
            return
        try:
            if audit and self._open is None and self._is_recording:
                self._final_audit([])
                self._send_audit(self._caches.audit_in_advance())
                if copies_asynchronously(self._device):
                    torch.accelerator.current_stream(self._device).synchronize()
        finally:
            self._caches.is_readable = False

    # One step

    def begin_step(self) -> None:
        """Gives the step its number, so that a step that is lost leaves a gap. Block updates come after this."""
        self._apply_feedback()
        self._step += 1
        self._caches.open_step()

    def record_batch(
        self,
        reqs: list[str],
        *,
        num_scheduled_tokens: Ints,
        num_computed_tokens: Ints,
        num_logits: Ints,
        is_prefilling: Flags,
        num_tokens_after_padding: int,
    ) -> None:
        """The host's view of the step, before the forward pass. The list and the arrays become the recorder's."""
        counts = num_scheduled_tokens, num_logits, is_prefilling, num_computed_tokens, num_tokens_after_padding
        batch = Batch(reqs, self._requests.indices(reqs, self._index_of), *counts)
        self._caches.begin(batch)
        if not self._is_recording:
            self._caches.close_step(batch, delivered=False)
            return
        self._send_requests(batch)
        plan = self._selector.select(self._step, batch)
        self._open = _OpenStep(batch, plan.selection, StepTensors(self._buffer.begin(plan)))

    def record_block_tables(
        self, block_tables: Sequence[Tensor], seq_lens: Tensor, num_accepted_tokens: Tensor | Gather | None = None
    ) -> None:
        """The device's tables, by cache group, before the forward pass. Recurrent states with drafts need the last."""
        self._caches.before_forward(self._current.batch, block_tables, seq_lens, num_accepted_tokens)

    def record_checkpoint(self, name: str, tensor: Tensor) -> None:
        """[tokens, ...] or [1, tokens, ...]. A graph may capture this call, so it also runs outside a step."""
        self._buffer.fingerprint(name, tensor)

    def record_inputs(
        self, *, input_ids: Tensor, positions: Tensor, seq_lens: Tensor, num_computed_tokens: Tensor | Gather
    ) -> None:
        """What the device was given. They may be padded."""
        tensors, stage = self._current.tensors, self._buffer.stage_tensor
        tensors.input_ids, tensors.positions = stage(input_ids), stage(positions)
        tensors.seq_lens, tensors.num_computed_tokens = stage(seq_lens), stage(num_computed_tokens)

    def record_cache_writes(self, slot_mappings: Mapping[int, Tensor]) -> None:
        """After the forward pass: reads back the rows and states that it wrote. The slots are by cache group."""
        step, slots = self._current, {}
        for group, mapping in slot_mappings.items():
            step.tensors.slot_mappings[group], slots[group] = self._buffer.stage_index(mapping)
        self._caches.after_forward(step.batch, slots)

    def record_attention_plan(self, checkpoint: str, planned: Ints, valid: Tensor) -> None:
        """For the step's first tokens: the entries that a sparse kernel was planned for, and those that exist."""
        stage = self._buffer.stage_tensor
        self._current.tensors.attention_plans[checkpoint] = stage(self._buffer.upload(planned)), stage(valid)

    def record_adapter_slots(self, token_slots: Tensor, adapter_ids: Sequence[int | None]) -> None:
        """The LoRA slot that the device has for each token, or -1, and the adapter in each slot."""
        self._current.tensors.adapter_slots = self._buffer.stage_tensor(token_slots), list(adapter_ids)

    def record_logits(self, name: str, logits: Tensor) -> None:
        """[rows with logits, vocabulary], before masks and penalties."""
        step = self._current
        step.tensors.raw_top_logits = self._buffer.fingerprint_logits(name, logits)
        step.tensors.vocab_size, step.logits = logits.shape[1], logits

    def record_processed_logits(self, logits: Tensor) -> None:
        """The same after masks and penalties, in one call or in consecutive chunks of rows."""
        self._current.tensors.top_logits.append(self._buffer.stage_top_logits(logits))

    def record_logprobs(self, token_ids: Tensor, returned: Tensor | None = None) -> None:
        """Scores the sampled tokens, [requests, most tokens], by the tensor that `record_logits` was given.

        `returned` has, for each of its rows, the logprob that the engine returns for the sampled token.
        """
        step = self._current
        logits, step.logits = step.logits, None
        if logits is None or not len(logits):
            return
        plan = self._scores.plan(step.batch, token_ids.shape[1])
        if (len(plan), len(step.batch.reqs)) != (len(logits), len(token_ids)):
            raise ValueError("the logits or the sampled tokens do not match the batch")
        step.tensors.scores = self._buffer.score_tokens(logits, token_ids, plan)
        step.tensors.returned_logprobs = None if returned is None else self._buffer.stage_tensor(returned)

    def record_sampled(self, token_ids: Tensor, num_sampled: Tensor) -> None:
        """[requests, most tokens], and how many of them each request got."""
        self._current.tensors.sampled = self._buffer.stage_tensor(token_ids), self._buffer.stage_tensor(num_sampled)

    def end_step(self) -> None:
        """Sends the step to the writer. It does nothing if no step is open."""
        if self._open is None:
            return
        batch, selection, tensors = self._open.batch, self._open.selection, self._open.tensors
        self._open = None
        numbers = self._buffer.send_numbers()
        vectors = self._buffer.send_vectors() if numbers and len(selection.dump_candidates) else (None, {})
        audit = self._caches.close_step(batch, delivered=numbers is not None)
        if numbers is None:
            self._send_only_tokens(tensors)
            self.record_error(LOST_STEP, _RING_FULL)
            return
        when = self._step, round(time.time(), 3), self._weight_version
        self._sender.send(StepMessage(*when, selection, numbers, tensors, audit, *vectors))

    # Weights

    def count_weight_update(self) -> None:
        """Rows from before and after an update are not twins."""
        self._weight_version += self._sender.is_armed

    def load_adapter(self, adapter_id: int, adapter: str, weights: Mapping[str, Tensor]) -> None:
        """Before the end of the first step that uses it. `weights` are on the host, and must not change."""
        if self._sender.is_armed:
            arrays = {name: _bytes_of(tensor) for name, tensor in weights.items()}
            self._sender.send(AdapterMessage(self._step, adapter_id, adapter, arrays))

    def record_weights(
        self, tensors: Sequence[NamedTensor], causes: list[str], version: int, received: int | None = None
    ) -> None:
        """Between steps. The last three arguments are those of `WeightsRecord`."""
        if not self._sender.is_armed:
            return
        pending = PendingWeights(tensors, self._device)
        record = WeightsRecord(causes, version, self._weight_version, pending.described, received, pending.unread)
        self.end_step()  # one that was never sampled
        self._buffer.begin_between_steps()
        self._buffer.stage_tensor(pending.totals)
        if numbers := self._buffer.numbers.send():
            self._sender.send(WeightsMessage(self._step, record, numbers))
        else:
            self.record_error(LOST_WEIGHTS, _RING_FULL)

    @property
    def _is_recording(self) -> bool:
        return self._settings.output != "off" and self._sender.is_armed and not self._crashed

    @property
    def _current(self) -> _OpenStep:
        if self._open is None:
            raise RuntimeError("no step is open: call record_batch first")
        return self._open

    def _index_of(self, req: str) -> int:
        """A request that was never added is still recorded, without prefix keys."""
        if (req_index := self._requests.req_id_to_index.get(req)) is None:
            req_index = self._requests.allocate(req)
            self._selector.add_request(req_index, req, [])
        return req_index

    def _send_requests(self, batch: Batch | None) -> None:
        live = len(self._requests.req_id_to_index)
        self._sender.send(BatchMessage(self._step, *self._requests.take_changes(), batch, live))

    def _send_only_tokens(self, tensors: StepTensors) -> None:
        first, last = tensors.input_ids, tensors.num_computed_tokens  # as `record_inputs` stages them
        if first and last and (numbers := self._buffer.numbers.send(first.start, last.end)):
            slots = first.shifted(-first.start), last.shifted(-first.start)
            self._sender.send(LostStepMessage(self._step, numbers, *slots))

    def _final_audit(self, reqs: Iterable[str] | None) -> None:
        self._send_audit(self._caches.audit_before_free(reqs))

    def _send_audit(self, audit: AuditInputs | None) -> None:
        if audit and self._is_recording:
            numbers = self._buffer.send_numbers() if audit.audited else None
            self._sender.send(AuditMessage(self._step, audit, numbers))

    def _apply_feedback(self) -> None:
        """Between steps."""
        for feedback in self._sender.poll(self._step, len(self._requests.req_id_to_index)):
            for req in feedback.no_longer_twins:
                if (req_index := self._requests.req_id_to_index.get(req)) is not None:
                    self._selector.forget_twin(req_index)
            if feedback.resend_block_tables:
                self._caches.resend_block_tables()
            for change in feedback.changes:
                self._settings = self._sender.settings = self._settings.changed(change)
                self._selector.change_settings(self._settings, self._requests.req_id_to_index)
                self._sender.send(SettingsMessage(self._step, self._settings))
            self._selector.watch_twins = self._settings.vectors == "split" and not feedback.stop_holding_rows
