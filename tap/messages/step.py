"""The message for one step."""

from dataclasses import dataclass

from msgspec import Struct, field

from tapreport.tap.format.records import NewRequest
from tapreport.tap.format.types import Flags, Ints

from .audit import AuditInputs
from .ring import Bytes, RingSlice, TensorSlot


@dataclass(frozen=True)
class NewRequestInputs:
    """A new request, with what else its rows depend on. The writer hashes that."""

    request: NewRequest
    prompt_embeds: Bytes | None = None
    whole_prompt: bool = False  # whether every row may depend on all of the prompt


class Batch(Struct, frozen=True):
    """The host's view of a step. Each array has one entry for each request."""

    reqs: list[str]
    req_indices: Ints  # below `max_num_reqs`, and the same while a request lives
    num_scheduled_tokens: Ints
    num_logits: Ints  # its last tokens, which get logits
    prefill: Flags
    num_computed_tokens: Ints
    num_tokens_after_padding: int


class BatchMessage(Struct, frozen=True, tag=True):
    """Sent before the forward pass, so that the writer knows what was in flight if the engine dies in it."""

    step: int
    finished: list[str]
    new_requests: list[NewRequestInputs]
    batch: Batch | None  # None between steps
    live: int  # how many requests have not finished


class RowSelection(Struct, frozen=True):
    rows: Ints  # the tokens to fingerprint
    dump_candidates: Ints  # the rows whose vectors go to the host, as indices into `rows`
    forced_dump: Flags  # for each candidate: dump it even if no twins split


class StepTensors(Struct):
    """What the device had. All but the fingerprints may be padded beyond the batch."""

    fingerprints: TensorSlot
    input_ids: TensorSlot | None = None
    positions: TensorSlot | None = None
    seq_lens: TensorSlot | None = None
    num_computed_tokens: TensorSlot | None = None
    slot_mappings: dict[int, TensorSlot] = field(default_factory=dict)  # by cache group
    attention_plans: dict[str, tuple[TensorSlot, TensorSlot]] = field(default_factory=dict)  # planned, valid
    raw_top_logits: tuple[TensorSlot, TensorSlot] | None = None  # ids and values, before masks and penalties
    top_logits: list[tuple[TensorSlot, TensorSlot]] = field(default_factory=list)  # ids and values, for some rows each
    sampled: tuple[TensorSlot, TensorSlot] | None = None  # the token ids, and how many each request has
    vocab_size: int = 0
    scores: TensorSlot | None = None  # a `scores.SCORE` for each row of logits
    returned_logprobs: TensorSlot | None = None  # the same rows' sampled tokens', as the worker returns them
    adapter_slots: tuple[TensorSlot, list[int | None]] | None = None  # each token's slot, and each slot's adapter id


class StepMessage(Struct, frozen=True, tag=True):
    """It follows its step's `BatchMessage`."""

    step: int
    time: float
    weight_version: int
    selection: RowSelection
    numbers: RingSlice
    tensors: StepTensors  # in `numbers`
    audit: AuditInputs | None  # in `numbers`; None without a cache ledger
    vectors: RingSlice | None  # in a ring of their own; None also when that was full
    vector_slots: dict[str, TensorSlot]  # by checkpoint: [dump candidates, width]


class LostStepMessage(Struct, frozen=True, tag=True):
    """The tokens of a step for which the ring had no more room. Later rows' prefix keys depend on them."""

    step: int
    numbers: RingSlice
    input_ids: TensorSlot
    num_computed_tokens: TensorSlot
