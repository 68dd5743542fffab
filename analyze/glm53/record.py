"""A glm53 step, and what its checkpoints' names mean."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..lines import refuse_deep
from ..pieces import Piece

EVENTS = ("host_dev_mismatch", "plan_mismatch", "state_changed", "kv_changed", "err")
Fields = dict[str, Any]

_BY_HEAD = ("kda.", "mla.q", "mla.out", "mla.kvidx", "mla.attn_out")
_LARGEST = 1 << 62
_PAIR_KEYS = ("a", "b", "pos", "first_diff", "ndiff", "ncp", "diffs", "first_diff_nbytes_ne")
_IDS = ("req", "a", "b")
# The types of the entries that the checks rely on. Any but a request's id may be null or absent.
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_IDS, "first_diff", "cp"), (str,)),
    **dict.fromkeys(("pos", "nc_host", "nc_dev", "ndiff", "ncp", "first_diff_nbytes_ne", "sampled", "argmax"), (int,)),
    "gap": (int, float),
    "diffs": (list,),
}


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

    def place_of(self, checkpoint: str | None) -> int:
        return list(self.cps).index(checkpoint) if checkpoint in self.cps else len(self.cps)


def decode(fields: Fields, piece: Piece) -> Glm53Step:
    def get(name: str, kind: type) -> Any:
        value = fields.get(name) or kind()
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise ValueError(f"`{name}` has the wrong type")
        return value

    if "rows" not in fields and "err" not in fields:
        raise KeyError("rows")
    if type(step := fields["step"]) is not int or not 0 <= step <= _LARGEST:
        raise ValueError("`step` is not a step number")
    pairs = _objects("pairs", get("pairs", list), *_PAIR_KEYS)
    if any(set(map(type, pair.get("diffs") or ())) - {str} for pair in pairs):
        raise ValueError("`diffs` is not a list of names")
    return Glm53Step(
        step=step,
        time=get("t", float),
        rows=_objects("rows", get("rows", list), "req", "pos", "nc_host", "nc_dev"),
        has_extra_tokens=get("n_tokens", int) > get("n_reqs", int),
        fed={req: _token(value) for req, value in get("fed", dict).items()},
        nc_after=get("nc_after", dict),
        sampled0=get("sampled0", dict),
        cps=get("cps", dict),
        ints=get("ints", dict),
        pairs=pairs,
        sample=_objects("sample", get("sample", list), "req", "gap", "sampled", "argmax"),
        events={name: _events(name, fields[name]) for name in EVENTS if fields.get(name)},
    )


def _objects(name: str, items: list[Any], *keys: str) -> list[Fields]:
    for key in keys:
        allowed, required = _TYPES[key], key in _IDS
        for item in items:
            if type(item) is not dict:
                raise ValueError(f"`{name}` is not a list of objects")
            if type(value := item.get(key)) not in allowed:
                if required or value is not None:
                    raise ValueError(f"`{key}` in `{name}` is missing or has the wrong type")
            elif type(value) is int and not -_LARGEST <= value <= _LARGEST:
                raise ValueError(f"`{key}` in `{name}` is too large")
    return items


def _events(name: str, value: Any) -> list[Any]:
    refuse_deep(value)
    events = value if isinstance(value, list) else [value]
    _objects(name, [event for event in events if isinstance(event, dict)], "cp", "pos")
    return events


def _token(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


@lru_cache(1 << 14)
def layer_of(checkpoint: str | None) -> int | None:
    match = re.search(r"(?:^L|layers\.)(\d{1,9})\b", checkpoint or "")
    return int(match[1]) if match else None


@lru_cache(1 << 14)
def is_replicated(name: str) -> bool:
    """The format declares no sharding, so that is known by name."""
    partial_sum = "moe_experts" in name and ".in" not in name.partition("moe_experts")[2]
    return not partial_sum and not any(part in name for part in _BY_HEAD)


@lru_cache(1 << 14)
def stem(checkpoint: str) -> str:
    """Without the `#i` or `@1` that marks a repeat."""
    return re.sub(r"([#@]\d+)+$", "", checkpoint)
