"""Turns a step's message into its record."""

from dataclasses import replace

import numpy as np

from tapreport.tap.format.fingerprints import PACKED
from tapreport.tap.format.hashing import digest
from tapreport.tap.format.prefix_keys import PrefixKeys
from tapreport.tap.format.records import Media, NewRequest, Step
from tapreport.tap.format.types import Hashes, Ints
from tapreport.tap.messages.ring import Bytes, TensorSlot
from tapreport.tap.messages.step import Batch, NewRequestInputs, StepMessage

from .adapters import Adapters
from .fingerprints import PackedFingerprints
from .sampling.check import SampledLogits
from .sampling.tokens import sampled_tokens


def assemble(
    message: StepMessage,
    batch: Batch,
    data: Bytes,
    changes: tuple[list[str], list[NewRequest]],
    prefix_keys: PrefixKeys,
    adapters: Adapters,
) -> tuple[Step, Hashes, SampledLogits | None]:
    """The record, the prefix key of every token, and what is known of the sampled tokens' logits.

    `data` is the message's slice of the ring, and `changes` are the requests that finished and those that are new.
    """
    tensors = message.tensors
    num_reqs, num_tokens = len(batch.reqs), int(batch.num_scheduled_tokens.sum())

    def unpadded(slot: TensorSlot | None, length: int) -> Ints:
        if slot is None:
            raise ValueError("the engine adapter did not call record_inputs")
        return slot.array(data)[:length].astype(np.int64)

    tokens, computed = unpadded(tensors.input_ids, num_tokens), unpadded(tensors.num_computed_tokens, num_reqs)
    slots = [unpadded(slot, num_tokens) for slot in tensors.slot_mappings.values()]
    keys = prefix_keys.feed(batch.reqs, batch.num_scheduled_tokens, computed, tokens)
    samples, logits = sampled_tokens(tensors, data, batch)
    step = Step(
        step=message.step,
        time=message.time,
        weight_version=message.weight_version,
        finished=changes[0],
        admitted=changes[1],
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
        fingerprints=PackedFingerprints(tensors.fingerprints.array(data).view(PACKED)[..., 0]),
        samples=samples,
    )
    return step.updated(adapters=adapters.on_step(step, message, data)), keys, logits


def with_input_digests(new: NewRequestInputs) -> NewRequest:
    """Adds a digest of each input that its rows depend on and that its token ids do not show."""
    request, inputs = new.request, {}
    if new.prompt_embeds is not None:
        inputs["embeddings"] = new.prompt_embeds.tobytes()
    if new.whole_prompt:
        inputs["prompt"] = repr((request.tokens[: request.prompt_len], request.media)).encode()
    digests = [Media(0, f"{name}:{digest(data):016x}") for name, data in inputs.items()]
    return replace(request, media=digests + request.media) if digests else request
