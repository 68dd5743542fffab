"""A safetensors file: the header's length in 8 bytes, the header in JSON, then the data with no gaps."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.dtypes import BY_SAFETENSORS_NAME, opaque
from tapreport.analyze.weights.files import File, as_text
from tapreport.analyze.weights.findings import DamageError, corrupt, truncated
from tapreport.analyze.weights.inventory import LOST
from tapreport.analyze.weights.tensor import Tensor, TensorLayout, in_one_piece, is_index
from tapreport.analyze.weights.text import LARGEST_JSON, parse_json


@dataclass(frozen=True)
class SafetensorsHeader:
    tensors: list[Tensor]
    metadata: Any
    damage: DamageError | None  # some tensors may still be whole


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[6:8] == b"\0\0"


def read_safetensors(file: File, start: int = 0) -> SafetensorsHeader:
    header, data = _header(file, start)
    metadata = header.pop("__metadata__", None)
    entries = sorted((_entry(file, as_text(name), entry) for name, entry in header.items()), key=lambda e: e[:2])
    tensors, end = [], 0
    for first, last, name, dtype, shape in entries:
        if first != end:
            raise corrupt(file.name, f"has {'a gap' if first > end else 'an overlap'} before the data of {name}")
        end = last
        tensor = _tensor(file, name, dtype, shape, data + first, last - first)
        tensors.append(replace(tensor, unreadable=LOST) if data + last > file.size else tensor)
    damage = None
    if data + end > file.size:
        damage = truncated(file.name, file.size, data + end)
    elif data + end < file.size:
        damage = corrupt(file.name, f"has {file.size - data - end:,} bytes after its data, so safetensors rejects it")
    return SafetensorsHeader(tensors, metadata, damage)


def _header(file: File, start: int) -> tuple[dict[str, Any], int]:
    head = file.read(start, 9)
    length = int.from_bytes(head[:8], "little")
    if head[8:] != b"{":
        raise corrupt(file.name, "does not start with a safetensors header")
    if length > LARGEST_JSON:
        raise InputError(
            f"{file.location.shown} claims a header of {length:,} bytes; the limit is {LARGEST_JSON >> 20} MB"
        )
    try:
        return parse_json(file.read(start + 8, length).decode(), f"the header of {file.name}"), start + 8 + length
    except ValueError as error:
        raise corrupt(file.name, f"has a header that is not JSON: {error}") from None


def _entry(file: File, name: str, entry: Any) -> tuple[int, int, str, str, list[int]]:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [first, last]}:
            if is_index(shape) and is_index([first, last]) and first <= last:
                return first, last, name, as_text(dtype), shape
    raise corrupt(file.name, f"gives {name} no valid dtype, shape and offsets")


def _tensor(file: File, name: str, dtype_name: str, shape: list[int], offset: int, size: int) -> Tensor:
    dtype, words = BY_SAFETENSORS_NAME.get(dtype_name), tuple(shape)
    if dtype and math.prod(shape) * dtype.size != size * dtype.lanes:
        raise corrupt(file.name, f"gives {name} {size:,} bytes, which does not fit {dtype_name} {shape}")
    if dtype is None:
        dtype, words = opaque(dtype_name), (size,)
    elif dtype.lanes > 1:  # the header counts values; rows of odd length share bytes, and are read as one
        words = (size,) if shape[-1] % dtype.lanes else (*shape[:-1], shape[-1] // dtype.lanes)
    return in_one_piece((name,), dtype, words, TensorLayout.dense(file, offset, words, dtype))
