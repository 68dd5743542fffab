"""Turns a line's JSON into a typed record. Every function raises ValueError for a record of the wrong shape.

Keys that are not known, as from a later release, are ignored.
"""

from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from .audit import AuditCounts, AuditRecord, CacheSpans, Event
from .fingerprints import SKETCH, Fingerprints, packed_length, unpack
from .records import ABRUPT_END, AbruptEnd, AdapterSlots, NewRequest, Samples, Step
from .types import Int
from .weights import KEY, WeightsRecord

T = TypeVar("T")


class _Samples(msgspec.Struct):
    row: list[Int]
    sampled: list[Int]
    argmax: list[Int]
    runner_up: list[Int]
    gap: list[float | None]  # null is NaN
    behind: list[float | None]
    greedy: list[bool]
    logprob: list[float | None] | None = None
    tempered: list[float | None] | None = None
    returned: list[float | None] | None = None
    allowed: list[Int] | None = None
    returned_checked: list[bool] | None = None
    events: list[Event] | None = None


class _Audit(msgspec.Struct, kw_only=True):
    step: Int
    audit: AuditCounts | msgspec.UnsetType = msgspec.UNSET
    events: list[Event] = msgspec.field(default_factory=list)
    spans: list[CacheSpans] = msgspec.field(default_factory=list)

    def record(self) -> AuditRecord | None:
        return None if self.audit is msgspec.UNSET else AuditRecord(self.step, self.audit, self.events, self.spans)


class _Step(_Audit, kw_only=True):
    time: float
    weights: Int
    finished: list[str]
    admitted: list[NewRequest]
    reqs: list[str]
    counts: list[Int]
    prefill: list[bool]
    host_computed: list[Int]
    device_computed: list[Int]
    seq_lens: list[Int]
    tokens: list[Int]
    positions: list[Int]
    slots: list[list[Int]]
    rows: list[Int]
    keys: str
    hash: str
    sketch: str
    nonfinite: str | None = None
    samples: _Samples | None = None
    dump: str | None = None
    adapters: AdapterSlots | None = None
    found: list[Event] | None = None


def decode(kind: type[T], fields: Any) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def decode_between_steps(fields: dict[str, Any]) -> AuditRecord | WeightsRecord | AbruptEnd | None:
    """A record that is no header, step or error. None if it is of an unknown kind."""
    if ABRUPT_END in fields:
        return decode(AbruptEnd, fields[ABRUPT_END])
    return decode(WeightsRecord, fields[KEY]) if KEY in fields else decode(_Audit, fields).record()


def decode_step(fields: dict[str, Any], checkpoints: int) -> Step:
    line = decode(_Step, fields)
    num_reqs, num_tokens = len(line.reqs), sum(line.counts)
    indices = line.rows + (line.samples.row if line.samples else [])
    if min(line.counts, default=1) < 1 or (indices and not 0 <= min(indices) <= max(indices) < num_tokens):
        raise ValueError("it names rows outside its batch")
    if any(len(slots) != num_tokens for slots in line.slots):
        raise ValueError("`slots` has the wrong length")
    return Step(
        step=line.step,
        time=line.time,
        weight_version=line.weights,
        finished=line.finished,
        admitted=line.admitted,
        reqs=line.reqs,
        counts=_column(line, "counts", num_reqs),
        prefill=_column(line, "prefill", num_reqs, np.bool_),
        host_computed=_column(line, "host_computed", num_reqs),
        device_computed=_column(line, "device_computed", num_reqs),
        seq_lens=_column(line, "seq_lens", num_reqs),
        tokens=_column(line, "tokens", num_tokens),
        positions=_column(line, "positions", num_tokens),
        slots=np.array(line.slots, np.int64).reshape(len(line.slots), num_tokens),
        rows=np.array(line.rows, np.int64),
        keys=unpack(line.keys, "<u8", (len(line.rows),)),
        fingerprints=_fingerprints(line, (len(line.rows), checkpoints)),
        samples=_samples(line.samples) if line.samples else None,
        dump=line.dump,
        audit=line.record(),
        adapters=line.adapters,
        found=line.found,
    )


def _column(line: msgspec.Struct, key: str, length: int, dtype: Any = np.int64) -> NDArray[Any]:
    if len(values := getattr(line, key)) != length:
        raise ValueError(f"`{key}` has the wrong length")
    return np.array(values, dtype)


def _samples(line: _Samples) -> Samples:
    length = len(line.row)

    def optional(key: str, dtype: Any) -> Any:
        return None if getattr(line, key) is None else _column(line, key, length, dtype)

    return Samples(
        row=_column(line, "row", length),
        sampled=_column(line, "sampled", length),
        argmax=_column(line, "argmax", length),
        runner_up=_column(line, "runner_up", length),
        gap=_column(line, "gap", length, np.float64),
        logit_gap_to_best=_column(line, "behind", length, np.float64),
        greedy=_column(line, "greedy", length, np.bool_),
        logprob=optional("logprob", np.float64),
        tempered=optional("tempered", np.float64),
        returned=optional("returned", np.float64),
        allowed=optional("allowed", np.int64),
        returned_checked=optional("returned_checked", np.bool_),
        events=line.events,
    )


def _fingerprints(line: _Step, shape: tuple[int, int]) -> Fingerprints:
    nonfinite = np.zeros(shape, "<u2") if line.nonfinite is None else unpack(line.nonfinite, "<u2", shape)
    if len(line.sketch) != packed_length(nonfinite.size * SKETCH.itemsize):
        raise ValueError("its sketches do not match its rows and checkpoints")
    unpack(line.sketch, SKETCH, shape)  # damage is refused here, where its line is known
    return Fingerprints(unpack(line.hash, "<u8", shape), nonfinite, line.sketch)
