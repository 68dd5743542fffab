"""The settings in which two runs differ."""

from dataclasses import dataclass
from typing import Any

from tapreport.tap.format.records import Header


@dataclass(frozen=True)
class Setting:
    name: str
    good: Any
    bad: Any


def differing_settings(good: Header, bad: Header) -> list[Setting]:
    """Of those that both record: transformers has no block size."""
    a, b = _settings(good), _settings(bad)
    return [Setting(name, a[name], b[name]) for name in a if name in b and a[name] != b[name]]


def quantization(header: Header) -> str | None:
    """Two runs can be held to each other's rounding only if this is the same."""
    if not header.quantized:
        return None
    weights, cache = header.engine.get("quantization"), header.engine.get("cache_dtype")
    plain = cache in (None, "auto", "float32", "float16", "bfloat16")
    return " with ".join([f"{weights} weights"] * bool(weights) + [f"a {cache} cache"] * (not plain)) or "quantized"


def _settings(header: Header) -> dict[str, Any]:
    plain = {name: getattr(header, name) for name in ("model", "tokenizer", "dtype", "device", "level")}
    if header.tokenizer in (None, header.model):
        del plain["tokenizer"]
    return (
        plain
        | vars(header.sizes)
        | header.versions
        | {name: value for name, value in header.engine.items() if name != "name"}
    )
