"""A glm53 step, and what its checkpoints' names mean."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..pieces import Piece

EVENTS = ("host_dev_mismatch", "plan_mismatch", "state_changed", "kv_changed", "err")
Fields = dict[str, Any]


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
        if not isinstance(value, (int, float) if kind is float else kind):
            raise ValueError(f"`{name}` has the wrong type")
        return value

    def objects(name: str, *texts: str) -> list[Fields]:
        if not all(isinstance(item[key], str) for item in get(name, list) for key in texts):
            raise ValueError(f"a request id in `{name}` is not text")
        return list(get(name, list))

    if "rows" not in fields and "err" not in fields:
        raise KeyError("rows")
    events = {name: fields[name] for name in EVENTS if fields.get(name)}
    return Glm53Step(
        step=get("step", int),
        time=get("t", float),
        rows=objects("rows", "req"),
        has_extra_tokens=get("n_tokens", int) > get("n_reqs", int),
        fed={req: _token(value) for req, value in get("fed", dict).items()},
        nc_after=get("nc_after", dict),
        sampled0=get("sampled0", dict),
        cps=get("cps", dict),
        ints=get("ints", dict),
        pairs=objects("pairs", "a", "b"),
        sample=objects("sample", "req"),
        events={name: value if isinstance(value, list) else [value] for name, value in events.items()},
    )


def _token(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


@lru_cache(1 << 14)
def layer_of(checkpoint: str | None) -> int | None:
    match = re.search(r"(?:^L|layers\.)(\d{1,9})\b", checkpoint or "")
    return int(match[1]) if match else None


def stem(checkpoint: str) -> str:
    """Without the `#i` or `@1` that marks a repeat."""
    return re.sub(r"([#@]\d+)+$", "", checkpoint)
