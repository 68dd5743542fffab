"""The records of a tap file, one JSON line each. docs/format.md is their specification."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from .events import Audit
from .mixing import Hashes
from .prints import Floats, Prints, pack, unpack
from .shapes import build, column

FORMAT = 1

REPLICATED = "replicated"  # the same on every tensor-parallel rank
SHARDED = "sharded"  # piece `shard` of `shards`, along the row
LOCAL = "local"  # neither, such as a partial sum

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def _line(fields: dict[str, Any]) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


@dataclass(frozen=True)
class Checkpoint:
    """A tap point in the forward pass."""

    name: str
    layer: int | None = None
    layout: str = REPLICATED
    shard: int = 0
    shards: int = 1
    masked: bool = False  # -inf is a mask here
    heads: int | None = None  # in the unsharded row, if it is made of heads
    discrete: bool = False  # it holds ids, which are the same or not: no distance means anything


@dataclass(frozen=True)
class Uncovered:
    what: str
    why: str
    layer: int | None = None


@dataclass(frozen=True)
class Media:
    """Input that token ids do not identify, such as an image, from `pos` on."""

    pos: int
    id: str


@dataclass(frozen=True)
class Admission:
    req: str
    tokens: list[int]  # all that it has so far, the cached ones too
    prompt_len: int
    cached: int = 0
    greedy: bool = False  # whether it is owed its argmax
    sampling: dict[str, Any] = field(default_factory=dict)
    adapter: str | None = None
    media: list[Media] = field(default_factory=list)


@dataclass(frozen=True)
class Coordinates:
    tp: int
    pp: int
    dp: int


@dataclass(frozen=True)
class Header:
    run: str
    started: float
    rank: int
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
    segment: int = 0
    first_step: int = 1
    live: list[Admission] = field(default_factory=list)

    def encode(self) -> bytes:
        return _line({"header": True, "format": FORMAT, **vars(self)})


@dataclass(frozen=True)
class Loss:
    """An `err` record: the recorder lost `lost`, `count` times between two steps."""

    err: str
    lost: str
    step: int
    last_step: int
    count: int = 1

    def encode(self) -> bytes:
        return _line(vars(self))


LOST_STEP = "the whole step"
LOST_AUDIT = "an audit of the cache"
LOST_DUMP = "a dump"  # the one loss that takes nothing from a report


@dataclass(frozen=True)
class Samples:
    """One entry for each token sampled, judged by the logits after masks and penalties."""

    row: Ints  # the token of the batch whose logits these are
    sampled: Ints
    argmax: Ints  # -1 where the logits were not seen
    runner_up: Ints
    gap: Floats
    behind: Floats  # at least this far below the best is the sampled token's logit
    greedy: Flags

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        row = column(fields, "row", np.int64)
        ids = (column(fields, name, np.int64, len(row)) for name in ("sampled", "argmax", "runner_up"))
        sampled, argmax, runner_up = ids
        gap, behind = (column(fields, name, np.float64, len(row)) for name in ("gap", "behind"))
        return cls(row, sampled, argmax, runner_up, gap, behind, column(fields, "greedy", np.bool_, len(row)))


@dataclass(frozen=True)
class Step:
    step: int
    time: float
    weights: int  # updates so far
    finished: list[str]  # before this step
    admitted: list[Admission]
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
    prints: Prints
    samples: Samples | None = None
    dump: str | None = None
    audit: Audit | None = None  # None without a cache ledger

    @cached_property
    def owners(self) -> Ints:
        """For each token, its request's place in the batch."""
        return np.arange(len(self.reqs)).repeat(self.counts)

    @cached_property
    def starts(self) -> Ints:
        """For each request, its first token's place in the batch."""
        return np.asarray(self.counts.cumsum() - self.counts)

    @cached_property
    def row_owners(self) -> Ints:
        """For each fingerprinted row, its request's place in the batch."""
        return self.owners[self.rows]

    def phase_of(self, token: int) -> str:
        return "prefill" if self.prefill[self.owners[token]] else "decode"

    def req_of(self, token: int) -> str:
        return self.reqs[int(self.owners[token])]

    def on_rank(self, time: float, prints: Prints) -> Self:
        """The same batch as another rank recorded it. The two share their arrays."""
        step = object.__new__(type(self))
        shared = {"owners": self.owners, "starts": self.starts, "row_owners": self.row_owners}
        vars(step).update(vars(self), **shared, time=time, prints=prints)
        return step

    def shares_batch(self, other: "Step") -> bool:
        """True only if the two are known to differ in nothing but their time and fingerprints."""
        return self.tokens is other.tokens and self.samples is other.samples

    def encode(self) -> bytes:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__ if name not in ("prints", "audit")}
        audit = self.audit.to_json() if self.audit else {}
        return _line(fields | audit | {"keys": pack(self.keys)} | self.prints.to_json())

    @classmethod
    def from_json(cls, fields: dict[str, Any], checkpoints: int) -> Self:
        """Raises KeyError, TypeError or ValueError for a record of the wrong shape."""
        plain = build(_Plain, fields)
        counts = column(fields, "counts", np.int64, len(plain.reqs))
        sizes = counts.tolist()
        tokens = column(fields, "tokens", np.int64, sum(sizes))
        rows = column(fields, "rows", np.int64)
        samples = Samples.from_json(fields["samples"]) if fields.get("samples") else None
        indices = rows.tolist() + (samples.row.tolist() if samples else [])
        if min(sizes, default=1) < 1 or (indices and not 0 <= min(indices) <= max(indices) < len(tokens)):
            raise ValueError("it names rows outside its batch")
        return cls(
            **vars(plain),
            counts=counts,
            prefill=column(fields, "prefill", np.bool_, len(counts)),
            host_computed=column(fields, "host_computed", np.int64, len(counts)),
            device_computed=column(fields, "device_computed", np.int64, len(counts)),
            seq_lens=column(fields, "seq_lens", np.int64, len(counts)),
            tokens=tokens,
            positions=column(fields, "positions", np.int64, len(tokens)),
            slots=np.array(fields["slots"], np.int64).reshape(len(fields["slots"]), len(tokens)),
            rows=rows,
            keys=unpack(fields["keys"], "<u8", rows.shape),
            prints=Prints.from_json(fields, (len(rows), checkpoints)),
            samples=samples,
            audit=Audit.from_json(fields) if "audit" in fields else None,
        )


@dataclass(frozen=True)
class _Plain:
    """The fields of a step that are not arrays."""

    step: int
    time: float
    weights: int
    finished: list[str]
    admitted: list[Admission]
    reqs: list[str]
    dump: str | None = None
