"""Turns a step's message into its record."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.fingerprints import RAW, Fingerprints
from tapreport.tap.format.hashing import digest
from tapreport.tap.format.prefix_keys import PrefixKeys
from tapreport.tap.format.records import Media, NewRequest, Samples, Step
from tapreport.tap.format.types import Hashes, Ints
from tapreport.tap.messages.ring import Bytes, TensorSlot
from tapreport.tap.messages.step import Batch, NewRequestInputs, StepMessage, StepTensors


def assemble(message: StepMessage, data: Bytes, prefix_keys: PrefixKeys) -> tuple[Step, Hashes]:
    """The record, and the prefix key of every token. `data` is the message's slice of the ring."""
    admitted = [with_input_digests(new) for new in message.new_requests]
    prefix_keys.update(message.finished, admitted)
    batch, tensors = message.batch, message.tensors
    num_reqs, num_tokens = len(batch.reqs), int(batch.num_scheduled_tokens.sum())

    def unpadded(slot: TensorSlot | None, length: int) -> Ints:
        if slot is None:
            raise ValueError("the engine adapter did not call record_inputs")
        return slot.array(data)[:length].astype(np.int64)

    tokens, computed = unpadded(tensors.input_ids, num_tokens), unpadded(tensors.num_computed_tokens, num_reqs)
    slots = [unpadded(slot, num_tokens) for slot in tensors.slot_mappings.values()]
    keys = prefix_keys.feed(batch.reqs, batch.num_scheduled_tokens, computed, tokens)
    step = Step(
        step=message.step,
        time=message.time,
        weight_version=message.weight_version,
        finished=message.finished,
        admitted=admitted,
        reqs=batch.reqs,
        counts=batch.num_scheduled_tokens,
        prefill=batch.prefill,
        host_computed=batch.num_computed_tokens,
        device_computed=computed,
        seq_lens=unpadded(tensors.seq_lens, num_reqs),
        tokens=tokens,
        positions=unpadded(tensors.positions, num_tokens),
        slots=np.array(slots, np.int64).reshape(-1, num_tokens),
        rows=message.selection.rows,
        keys=keys[message.selection.rows],
        fingerprints=Fingerprints.from_raw(tensors.fingerprints.array(data).view(RAW)[..., 0]),
        samples=_samples(tensors, data, batch, prefix_keys),
    )
    return step, keys


def with_input_digests(new: NewRequestInputs) -> NewRequest:
    """Adds a digest of each input that its rows depend on and that its token ids do not show."""
    request, inputs = new.request, {}
    if new.prompt_embeds is not None:
        inputs["embeddings"] = new.prompt_embeds.tobytes()
    if new.whole_prompt:
        inputs["prompt"] = repr((request.tokens[: request.prompt_len], request.media)).encode()
    digests = [Media(0, f"{name}:{digest(data):016x}") for name, data in inputs.items()]
    return replace(request, media=digests + request.media)


def _samples(tensors: StepTensors, data: Bytes, batch: Batch, prefix_keys: PrefixKeys) -> Samples | None:
    if tensors.sampled is None:
        return None
    token_ids, num_sampled = (slot.array(data) for slot in tensors.sampled)
    accepted = np.minimum(num_sampled, batch.num_logits)
    owners, nth = np.nonzero(np.arange(token_ids.shape[1]) < accepted[:, None])
    sampled = token_ids[owners, nth].astype(np.int64)
    ids, values = _top_logits(tensors, data, int(batch.num_logits.sum()))
    logit_rows = (np.cumsum(batch.num_logits) - batch.num_logits)[owners] + nth
    ids, values = ids[logit_rows], values[logit_rows]
    among_top = ids == sampled[:, None]
    column = np.where(among_top.any(1), among_top.argmax(1), -1)
    with np.errstate(invalid="ignore"):
        gap = values[:, 0] - values[:, 1]
        # JSON has no infinity, and a token that was masked out is infinitely far below the best.
        to_best = np.minimum(values[:, 0] - values[np.arange(len(column)), column], np.finfo(np.float32).max)
    return Samples(
        row=(np.cumsum(batch.num_scheduled_tokens) - batch.num_logits)[owners] + nth,
        sampled=sampled,
        argmax=ids[:, 0].copy(),
        runner_up=ids[:, 1].copy(),
        gap=gap,
        logit_gap_to_best=np.where(np.isfinite(values[:, 0]), to_best, np.nan),
        greedy=np.array([prefix_keys.is_greedy(req) for req in batch.reqs], bool)[owners],
    )


def _top_logits(tensors: StepTensors, data: Bytes, rows: int) -> tuple[Ints, NDArray[Any]]:
    """The sampler may process the logits in several chunks. Unless it showed them all, none is used."""
    ids = [slot.array(data) for slot, _ in tensors.top_logits]
    if sum(map(len, ids)) == rows > 0:
        return np.concatenate(ids), np.concatenate([slot.array(data) for _, slot in tensors.top_logits])
    return np.full((rows, 2), -1), np.full((rows, 2), np.nan, np.float32)
