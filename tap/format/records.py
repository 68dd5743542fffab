"""The records of a tap file, one JSON line each. docs/format.md is their specification."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson

from . import roles
from .audit import AuditRecord, Event
from .digests import RankDigest
from .fingerprints import Fingerprints, pack
from .types import Flags, Floats, Hashes, Int, Ints

FORMAT = 2
DUMP_FORMAT = 1

# What a segment holds.
STEPS = "steps"  # with their fingerprints
JOURNAL = "journal"
EVIDENCE = "evidence"  # some steps with their fingerprints, which a journal has or had too
OFF = "off"  # the level of a segment whose steps were not recorded, as asked
LOST_MARK = ".lost.jsonl"  # ends the name of an empty file, which says that not even an error could be written

DUMP_MARK = "tapdump"  # a request with this in its id is dumped

REPLICATED = "replicated"  # the same on every tensor-parallel rank
SHARDED = "sharded"  # shard `shard` of `shards`, along the row
LOCAL = "local"  # neither, such as a partial sum


_KEYS = {"weight_version": "weights", "logit_gap_to_best": "behind"}  # fields with another name on disk


def _line(fields: dict[str, Any]) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


@dataclass(frozen=True)
class Checkpoint:
    """A tensor of the forward pass that is fingerprinted. Without a `role`, its name supplies the last four fields."""

    name: str
    layer: Int | None = None
    layout: str = REPLICATED
    shard: Int = 0
    shards: Int = 1
    masked: bool = False  # -inf is a mask here
    heads: Int | None = None  # in the unsharded row, if it is made of heads
    discrete: bool = False  # it holds ids, which are equal or not: a distance means nothing
    role: str = ""  # one of `roles`
    block: str | None = None
    rotary: bool = False  # RoPE has turned it, so it depends on the absolute position
    rescaled: bool = False  # it is fp8 over a power of two, which rounding can halve or double

    def __post_init__(self) -> None:
        if not self.role:
            for name, value in roles.meaning_of(self.name)._asdict().items():
                object.__setattr__(self, name, getattr(self, name) or value)
        elif self.role == roles.OTHER and roles.meaning_of(self.name).role == roles.SCALE:  # as older taps declare it
            object.__setattr__(self, "role", roles.SCALE)


def has_role(checkpoints: Sequence[Checkpoint], *wanted: str) -> Flags:
    return np.array([each.role in wanted for each in checkpoints], bool)


@dataclass(frozen=True)
class Uncovered:
    """A part of the model that is not recorded."""

    what: str
    why: str
    layer: Int | None = None  # set if the whole layer has no checkpoint
    role: str = ""  # of the checkpoints that are missing

    def __post_init__(self) -> None:
        if not self.role:
            object.__setattr__(self, "role", roles.meaning_of(self.what).role)


@dataclass(frozen=True)
class Media:
    """Input that token ids do not identify, such as an image, from `pos` on."""

    pos: Int
    id: str


@dataclass(frozen=True)
class NewRequest:
    req: str
    tokens: list[Int]  # all that it has so far, the cached ones too
    prompt_len: Int
    cached: Int = 0
    greedy: bool = False  # whether the sampled token must be the argmax
    sampling: dict[str, Any] = field(default_factory=dict)
    adapter: str | None = None
    media: list[Media] = field(default_factory=list)
    adapter_id: Int | None = None  # the engine's number for it
    adapter_hash: str | None = None  # of its weights
    standard_sampler: bool = False  # whether `sampling` names all that the sampler does to its logits


@dataclass(frozen=True)
class Coordinates:
    tp: Int
    pp: Int
    dp: Int


@dataclass(frozen=True)
class Header:
    run: str
    started: float
    rank: Int
    coords: Coordinates
    sizes: Coordinates
    level: str
    model: str
    dtype: str
    device: str
    checkpoints: list[Checkpoint]
    run_is_per_host: bool = False  # other hosts give the same run another id
    tokenizer: str | None = None
    quantized: bool = False
    moe: bool = False
    speculative: bool = False  # the host's counter is then an upper bound
    uncovered: list[Uncovered] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    kernels: str | None = None  # the fingerprint kernels' backend
    host: str | None = None
    holds: str = STEPS
    # These come last: the reader decodes what precedes them once for all of a rank's segments.
    segment: Int = 0
    first_step: Int = 1
    removed: list[tuple[Int, Int]] = field(default_factory=list)  # steps that the disk budget took: first and last
    live: list[NewRequest] = field(default_factory=list)

    @property
    def engine_name(self) -> str | None:
        """Older taps name their engine only among their versions."""
        name = self.engine.get("name") or next(filter(self.versions.get, ("vllm", "transformers")), None)
        return name if isinstance(name, str) else None

    @cached_property
    def digest_columns(self) -> tuple[Ints, int | None]:
        """The replicated checkpoints, and the last of them that is a hidden state."""
        replicated = [at for at, each in enumerate(self.checkpoints) if each.layout == REPLICATED]
        hidden = [
            at for at in replicated if not (self.checkpoints[at].discrete or self.checkpoints[at].role == roles.LOGITS)
        ]
        return np.array(replicated, np.int64), hidden[-1] if hidden else None

    def encode(self) -> bytes:
        return _line({"header": True, "format": FORMAT} | {name: getattr(self, name) for name in self.__match_args__})


@dataclass(frozen=True)
class ErrorRecord:
    """An `err` record: the recorder lost `lost`, `count` times between two steps."""

    err: str
    lost: str
    step: Int
    last_step: Int
    count: Int = 1

    def encode(self) -> bytes:
        return _line(vars(self))


@dataclass(frozen=True)
class AbruptEnd:
    """The engine raised an exception in a step, or its process ended without shutting down."""

    step: Int  # the one in flight, or else the last
    time: float
    error: str | None = None  # None: the process ended
    live: Int = 0  # how many requests had not finished
    # The batch in flight, as in a step.
    reqs: list[str] = field(default_factory=list)
    counts: list[Int] = field(default_factory=list)
    host_computed: list[Int] = field(default_factory=list)
    admitted: list[NewRequest] = field(default_factory=list)  # since the last step that was written

    def encode(self) -> bytes:
        return _line({ABRUPT_END: vars(self), "step": self.step})


ABRUPT_END = "abrupt_end"

LOST_STEP = "the whole step"
LOST_AUDIT = "an audit of the cache"
LOST_LEDGER = "the cache ledger"
LOST_WEIGHTS = "the weights' fingerprints"
LOST_EVIDENCE = "the last steps' fingerprints"
LOST_DUMP = "a dump"  # the one error that takes nothing from a report


@dataclass(frozen=True)
class Samples:
    """One entry for each token sampled, judged by the logits after masks and penalties."""

    row: Ints  # the token of the batch whose logits these are
    sampled: Ints
    argmax: Ints  # -1 where the logits were not seen
    runner_up: Ints
    gap: Floats  # between the two best logits
    logit_gap_to_best: Floats  # the sampled token's logit is at least this far below the best
    greedy: Flags
    # These are None if the logits were not scored, and NaN for a token that was not.
    logprob: Floats | None = None  # the model's, before any processing but a grammar's mask
    tempered: Floats | None = None  # the same at the request's temperature. None if that is 0 or 1 for all.
    returned: Floats | None = None  # what the worker returned as the logprob. None if no request asked.
    allowed: Ints | None = None  # one of the three values below
    returned_checked: Flags | None = None
    events: list[Event] | None = None


# Whether a sampled token was held to its request's settings. One that passed may still be where a tie, or a sum that
# rounds, decides whether it is allowed.
UNCHECKED, CHECKED, SURELY_ALLOWED = range(3)


@dataclass(frozen=True)
class AdapterSlots:
    """Which LoRA adapter each token of a step got."""

    slots: list[Int]  # for each token, as the device had it. -1 is none.
    loaded: list[str | None]  # for each slot, the hash of its adapter's weights
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class JournalEntry:
    """What a journal keeps of a step's fingerprints."""

    digest: RankDigest
    row_hashes: Ints  # for each request: of all its fingerprints in the step, or 0 if it has none
    untaken: list[int]  # the checkpoints that no row has


@dataclass(frozen=True)
class Step:
    step: Int
    time: float
    weight_version: Int  # weight updates so far
    finished: list[str]  # before this step
    admitted: list[NewRequest]
    # One entry for each request, in batch order. The counters are the tokens computed before this step.
    reqs: list[str]
    counts: Ints
    prefill: Flags
    host_computed: Ints
    device_computed: Ints
    seq_lens: Ints
    # One entry for each token.
    tokens: Ints
    positions: Ints
    slots: Ints  # [cache groups, tokens]
    # One entry for each token that has fingerprints.
    rows: Ints
    keys: Hashes  # 0 where the prefix is unknown
    fingerprints: Fingerprints
    samples: Samples | None = None
    dump: str | None = None
    audit: AuditRecord | None = None  # None without a cache ledger
    adapters: AdapterSlots | None = None  # None if the engine serves no adapters
    found: list[Event] | None = None  # by the writer in the fingerprints, where those may not be on disk
    journal: JournalEntry | None = None  # if it was read from a journal. It then has no `rows` and no `slots`.

    @cached_property
    def token_to_req(self) -> Ints:
        """For each token, its request's place in the batch."""
        return np.arange(len(self.reqs)).repeat(self.counts)

    @cached_property
    def query_start_loc(self) -> Ints:
        """For each request, its first token's place in the batch."""
        return np.asarray(self.counts.cumsum() - self.counts)

    @cached_property
    def row_to_req(self) -> Ints:
        """For each fingerprinted row, its request's place in the batch."""
        return self.token_to_req[self.rows]

    def by_request(self, values: Hashes) -> Hashes:
        """Adds up a number of each fingerprinted row."""
        if len(self.reqs) == len(self.tokens) == len(values):
            return values
        sums = np.zeros(len(self.reqs), np.uint64)
        np.add.at(sums, self.row_to_req, values)
        return sums

    def phase_of(self, token: int) -> str:
        return "prefill" if self.prefill[self.token_to_req[token]] else "decode"

    def req_of(self, token: int) -> str:
        return self.reqs[int(self.token_to_req[token])]

    def on_rank(self, time: float, fingerprints: Fingerprints) -> Self:
        """The same batch as another rank recorded it. The two share their arrays."""
        shared = {name: getattr(self, name) for name in ("token_to_req", "query_start_loc", "row_to_req")}
        return self.updated(**shared, time=time, fingerprints=fingerprints)

    def updated(self, **changes: Any) -> Self:
        """`replace` for fields that the cached properties do not depend on, which it keeps."""
        step = object.__new__(type(self))
        vars(step).update(vars(self), **changes)
        return step

    def shares_batch(self, other: "Step") -> bool:
        """True only if the two are known to differ in nothing but their time and fingerprints."""
        return self.tokens is other.tokens and self.samples is other.samples

    def encode(self) -> bytes:
        """The reader's fast path relies on this order of keys."""
        fields = {_KEYS.get(name, name): getattr(self, name) for name in self.__dataclass_fields__}
        for name in ("fingerprints", "audit", "journal", *(n for n in ("adapters", "found") if fields[n] is None)):
            del fields[name]
        if self.samples:
            known = {name: values for name, values in vars(self.samples).items() if values is not None}
            fields["samples"] = {_KEYS.get(name, name): values for name, values in known.items()}
        audit = self.audit.to_json() if self.audit else {}
        return _line(fields | audit | {"keys": pack(self.keys)} | self.fingerprints.to_json())
