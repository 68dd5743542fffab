"""Builds typed records from parsed JSON, and refuses values of the wrong shape."""

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Convert = Callable[[Any], Any]

_SMALLEST, _LARGEST = -(1 << 63), (1 << 63) - 1


def build(kind: type[T], fields: Any) -> T:
    """A dataclass from a JSON object. Keys that it does not know, from a later writer, are ignored."""
    if not isinstance(fields, dict):
        raise ValueError(f"a {kind.__name__} is not an object")
    converters, required = _layout(typing.cast(Any, kind))
    if not required <= fields.keys():
        raise ValueError(f"`{min(required - fields.keys())}` is missing")
    return kind(**{name: convert(fields[name]) for name, convert in converters.items() if name in fields})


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
def _layout(kind: type) -> tuple[dict[str, Convert], set[str]]:
    """Each field's converter, and the fields that have no default."""
    bare = (f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING)
    return {name: _converter(name, hint) for name, hint in typing.get_type_hints(kind).items()}, set(bare)


def _converter(name: str, hint: Any) -> Convert:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:  # always `X | None`
        present = _converter(name, inner[0])
        return lambda value: None if value is None else present(value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return partial(build, hint)
    allowed = (int, float) if hint is float else (origin or hint,)

    def check(value: Any) -> Any:
        if type(value) not in allowed or (hint is int and not _SMALLEST <= value <= _LARGEST):
            raise ValueError(f"`{name}` has the wrong type")
        return value

    if origin is not list:
        return check
    if inner[0] is int:
        return lambda values: _whole_numbers(name, check(values))
    item = _converter(name, inner[0])
    return lambda values: [item(value) for value in check(values)]


def _whole_numbers(name: str, values: list[Any]) -> list[int]:
    """A prompt can hold a million, so they are checked without a call for each."""
    if values and (set(map(type, values)) != {int} or min(values) < _SMALLEST or max(values) > _LARGEST):
        raise ValueError(f"`{name}` is not a list of whole numbers")
    return values
