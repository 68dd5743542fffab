"""A glm53 step, and what its checkpoints' names mean."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from tapreport.analyze.reader.foreign import Fields
from tapreport.analyze.reader.lines import refuse_deep
from tapreport.tap.format.codec import decode

EVENTS = ("host_dev_mismatch", "plan_mismatch", "state_changed", "kv_changed", "err")

_BY_HEAD = ("kda.", "mla.q", "mla.out", "mla.kvidx", "mla.attn_out")
_Number = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]


class _Row(msgspec.Struct):
    req: str
    pos: _Number | None = None
    nc_host: _Number | None = None
    nc_dev: _Number | None = None


class _Pair(msgspec.Struct):
    a: str
    b: str
    pos: _Number | None = None
    first_diff: str | None = None
    ndiff: _Number | None = None
    ncp: _Number | None = None
    diffs: list[str] | None = None
    first_diff_nbytes_ne: _Number | None = None


class _Sample(msgspec.Struct):
    req: str
    gap: _Number | float | None = None
    sampled: _Number | None = None
    argmax: _Number | None = None


class _Event(msgspec.Struct):
    cp: str | None = None
    pos: _Number | None = None


class _Line(msgspec.Struct):
    step: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
    t: float = 0.0
    n_tokens: int = 0
    n_reqs: int = 0
    rows: tuple[_Row, ...] = ()
    pairs: tuple[_Pair, ...] = ()
    sample: tuple[_Sample, ...] = ()


@dataclass(frozen=True)
class Glm53Step:
    step: int
    time: float
    rows: list[Fields]
    has_extra_tokens: bool  # prefill or drafts
    fed: dict[str, Any]  # by request: the token that the next step is fed
    nc_after: dict[str, Any]
    sampled0: dict[str, Any]
    cps: dict[str, Any]  # in execution order: a hash for each row
    ints: dict[str, Any]
    pairs: list[Fields]
    sample: list[Fields]
    events: dict[str, list[Any]]

    def wanted_rows(self, req: str) -> int:
        return sum(req in row["req"] for row in self.rows)

    def row_of(self, req: str | None) -> Fields:
        return next((row for row in reversed(self.rows) if row["req"] == req), {})

    def index_of(self, checkpoint: str | None) -> int:
        return list(self.cps).index(checkpoint) if checkpoint in self.cps else len(self.cps)


def decode_glm53_step(fields: Fields) -> Glm53Step:
    """The checks read the objects as they came, since findings quote them. The structs only check their types."""
    if "rows" not in fields and "err" not in fields:
        raise KeyError("rows")
    fields = {name: value for name, value in fields.items() if value or name == "step"}
    line = decode(_Line, fields)
    return Glm53Step(
        step=line.step,
        time=line.t,
        rows=fields.get("rows", []),
        has_extra_tokens=line.n_tokens > line.n_reqs,
        fed={req: _token(value) for req, value in _table(fields, "fed").items()},
        nc_after=_table(fields, "nc_after"),
        sampled0=_table(fields, "sampled0"),
        cps=_table(fields, "cps"),
        ints=_table(fields, "ints"),
        pairs=fields.get("pairs", []),
        sample=fields.get("sample", []),
        events={name: _events(fields[name]) for name in EVENTS if name in fields},
    )


def _table(fields: Fields, name: str) -> Fields:
    """Not copied: ranks that agree share one object, which is how they are compared quickly."""
    if not isinstance(table := fields.get(name, {}), dict):
        raise ValueError(f"`{name}` is not an object")
    return table


def _events(value: Any) -> list[Any]:
    refuse_deep(value)
    events = value if isinstance(value, list) else [value]
    decode(list[_Event], [event for event in events if isinstance(event, dict)])
    return events


def _token(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


@lru_cache(1 << 14)
def is_replicated(name: str) -> bool:
    """The format declares no sharding, so that is known by name."""
    partial_sum = "moe_experts" in name and ".in" not in name.partition("moe_experts")[2]
    return not partial_sum and not any(part in name for part in _BY_HEAD)


@lru_cache(1 << 14)
def stem(checkpoint: str) -> str:
    """Without the `#i` or `@1` that marks a repeat."""
    return re.sub(r"([#@]\d+)+$", "", checkpoint)
