"""Builds typed records from parsed JSON, and refuses values of the wrong shape."""

import dataclasses
import types
import typing
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


def build(kind: type[T], fields: Any) -> T:
    """A dataclass from a JSON object. Keys that it does not know, from a later writer, are ignored."""
    if not isinstance(fields, dict):
        raise ValueError(f"a {kind.__name__} is not an object")
    known, required = _layout(typing.cast(Any, kind))
    if missing := required - fields.keys():
        raise ValueError(f"`{min(missing)}` is missing")
    return kind(**{name: _convert(name, hint, fields[name]) for name, hint in known.items() if name in fields})


def column(fields: dict[str, Any], name: str, dtype: Any, length: int | None = None) -> NDArray[Any]:
    """A flat list of numbers as an array. In a float column, null is NaN."""
    try:
        array = np.array(fields[name], dtype)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"`{name}` is not a list of numbers") from None
    if array.ndim != 1 or length not in (None, len(array)):
        raise ValueError(f"`{name}` has the wrong length")
    return array


@cache
def _layout(kind: type) -> tuple[dict[str, Any], set[str]]:
    """Each field's type, and the fields that have no default."""
    bare = (f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING)
    return typing.get_type_hints(kind), set(bare)


def _convert(name: str, hint: Any, value: Any) -> Any:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:  # always `X | None`
        return None if value is None else _convert(name, inner[0], value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value)
    if not isinstance(value, (int, float) if hint is float else origin or hint):
        raise ValueError(f"`{name}` has the wrong type")
    if isinstance(value, list) and inner[0] is not int:
        return [_convert(name, inner[0], item) for item in value]
    return value
