"""Applies a quantized weight's scales, a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tapreport.analyze.weights.dtypes import BY_NAME, Array, Dtype
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.text import parse_json
from tapreport.analyze.weights.tiles import Box, Index

from .parts import QuantizedWeight
from .scheme import Scheme

E8M0, _FP4 = BY_NAME["float8_e8m0fnu"], BY_NAME["float4_e2m1fn_x2"]
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_VALUES_AT_ONCE = 1 << 18
_LARGEST_STATE = 1 << 16


class UndecodableError(Exception):
    """Why a weight's parts do not give a matrix of the shape that was asked for."""


@dataclass(frozen=True)
class DecodedRows:
    """Each broadcasts to [rows, columns]."""

    codes: Array  # less their zero point
    gaps: Array  # between a code and the next
    scales: Array


def scale_dtype(scale: Tensor) -> Dtype:
    """MX formats store their exponents as uint8."""
    return E8M0 if scale.dtype.name == "uint8" else scale.dtype


class Dequantizer:
    def __init__(self, weight: QuantizedWeight, shape: Index, scheme: Scheme | None) -> None:
        """`shape` is that of the weight before it was quantized."""
        codes, scale = weight.codes, weight.scale
        if codes is None or scale is None or weight.packing == "unknown" or len(shape) < 2 or 0 in shape:
            raise UndecodableError("it is quantized in a way that is not known")
        if any(part.dtype.kind in ("complex", "opaque") for part in weight.parts.values()):
            raise UndecodableError("a part of it has a dtype that cannot be decoded")
        if why := next((part.unreadable for part in weight.parts.values() if part.unreadable), None):
            raise UndecodableError(why)
        self._weight, self._codes, self._scale, self._shape = weight, codes, scale, shape
        self._scheme = scheme or Scheme("", zero_offset=1)
        self._bits = next((bits for bits in (2, 4, 8) if weight.shape(bits) == shape), 0)
        if not self._bits and weight.packing != "bnb4":
            raise UndecodableError(f"its {codes.dtype.name} {list(codes.shape)} does not unpack to {list(shape)}")

    def boxes(self) -> Iterator[Box]:
        """Whole rows of one matrix each."""
        *stack, rows, columns = self._shape
        step = max(8, _VALUES_AT_ONCE // columns // 8 * 8)
        for matrix in np.ndindex(*stack):
            for start in range(0, rows, step):
                yield Box((*matrix, start, 0), (*(1,) * len(stack), min(step, rows - start), columns))

    def read(self, box: Box) -> DecodedRows:
        readers: dict[str, Callable[[Box], DecodedRows]] = {
            "gptq": self._by_column,
            "awq": self._by_column,
            "bnb4": self._bnb4,
        }
        try:
            return readers.get(self._weight.packing, self._by_row)(box)
        except (LookupError, TypeError, ValueError):
            raise UndecodableError("its scales do not fit it") from None

    def _by_row(self, box: Box) -> DecodedRows:
        parts, packing, rows = self._weight.parts, self._weight.packing, box.size[-2]
        words = _slab(self._codes, box.start[:-1], rows).reshape(rows, -1)
        dtype = self._codes.dtype if packing == "none" else _FP4
        if packing == "int32":
            codes, gaps = _unpacked(words, self._bits) - (1 << self._bits - 1), np.ones(1)
        else:
            codes = dtype.widen(dtype.unpack(words))
            gaps = _gaps(dtype, codes) if dtype.kind == "float" else np.ones(1)
        scales = self._spread(self._scale, box, scale_dtype(self._scale)) / (127 if "SCB" in parts else 1)
        if zeros := parts.get("weight_zero_point"):
            codes = codes - self._zero_points(zeros, box)
        if factor := parts.get("weight_global_scale"):
            scales = scales / self._spread(factor, box, factor.dtype)
        if factor := parts.get("weight_scale_2"):
            scales = scales * self._spread(factor, box, factor.dtype)
        return DecodedRows(codes, gaps, scales)

    def _zero_points(self, zeros: Tensor, box: Box) -> Array:
        if zeros.dtype.name != "int32":
            return self._spread(zeros, box, zeros.dtype)
        each = 32 // self._bits  # packed along the rows
        first, rows = box.start[-2], box.size[-2]
        words = _slab(zeros, (*box.start[:-2], first // each), -(-(first % each + rows) // each))
        points = _unpacked(words.T, self._bits).T[first % each :][:rows] - (1 << self._bits - 1)
        return np.asarray(points[:, self._groups(points.shape[1])])

    def _spread(self, scale: Tensor, box: Box, dtype: Dtype) -> Array:
        """A tensor with a value for each block, as a value for each weight."""
        matrix, first, rows = box.start[:-2], box.start[-2], box.size[-2]
        if scale.elements == 1:
            return dtype.widen(_whole(scale)).reshape(1, 1)
        grid = (*scale.words[len(matrix) :], 1, 1)[:2]
        if scale.words[: len(matrix)] != self._shape[:-2] or len(scale.words) > len(self._shape):
            raise ValueError(scale.name)
        at = np.arange(first, first + rows) // self._block(0, grid[0])
        needed = int(at[-1] - at[0]) + 1
        words = _slab(scale, (*matrix, int(at[0])), needed) if scale.words[len(matrix) :] else _whole(scale)[matrix]
        return np.asarray(dtype.widen(np.reshape(words, (needed, -1)))[at - at[0]][:, self._groups(grid[1])])

    def _block(self, axis: int, blocks: int) -> int:
        """The last block may be short, and then only the config tells their size."""
        length = self._shape[axis - 2]
        sizes = [block[axis] or length for block in self._scheme.blocks] + [-(-length // max(blocks, 1))]
        if not (fitting := [size for size in sizes if -(-length // size) == blocks]):
            raise ValueError(blocks)
        return fitting[0]

    def _groups(self, groups: int) -> Array:
        """The group of each column."""
        order = self._weight.parts.get("g_idx") or self._weight.parts.get("weight_g_idx")
        if order and order.words == self._shape[-1:] and (stated := order.dtype.decode(_whole(order))).min() >= 0:
            return stated
        return np.arange(self._shape[-1]) // self._block(1, groups)

    def _by_column(self, box: Box) -> DecodedRows:
        """GPTQ and AWQ store the transpose."""
        first, rows, is_awq = box.start[0], box.size[0], self._weight.packing == "awq"

        def along_outputs(packed: Tensor) -> Array:
            each = 32 // self._bits
            values = _unpacked(_columns(packed, first // each, -(-(first % each + rows) // each)), self._bits)
            if is_awq:
                values = values.reshape(len(values), -1, each)[..., _AWQ_ORDER].reshape(len(values), -1)
            return values[:, first % each :][:, :rows].T

        codes = along_outputs(self._codes) if is_awq else _unpacked(_columns(self._codes, first, rows).T, self._bits)
        groups = self._groups(self._scale.words[0])
        zeros = (along_outputs(self._weight.parts["qzeros"]) + (not is_awq) * self._scheme.zero_offset) % (
            1 << self._bits
        )
        scales = self._scale.dtype.widen(_columns(self._scale, first, rows)).T
        return DecodedRows(codes - zeros[:, groups], np.ones(1), scales[:, groups])

    @cached_property
    def _bnb_state(self) -> dict[str, Any]:
        state = self._weight.parts["quant_state"]
        found = parse_json(_whole(state).tobytes().decode(), state.name) if state.nbytes < _LARGEST_STATE else None
        if not isinstance(found, dict) or tuple(found["shape"]) != self._shape:
            raise UndecodableError(f"its quant_state is not for the shape {list(self._shape)}")
        return found

    def _bnb4(self, box: Box) -> DecodedRows:
        """bitsandbytes flattens the matrix, and looks each code up in a table."""
        parts, state = self._weight.parts, self._bnb_state
        at = np.arange(box.volume) + int(np.ravel_multi_index(box.start, self._shape))
        size = self._codes.dtype.size
        first, last = int(at[0]) // 2 // size, int(at[-1]) // 2 // size
        packed = _slab(self._codes, (first,), last - first + 1).ravel().view(np.uint8)
        codes = np.stack([packed >> 4, packed & 15], axis=-1).ravel()[at - 2 * size * first]
        blocks = at // state["blocksize"]
        scales = _picked(self._scale, blocks)
        if "nested_absmax" in parts:
            outer = _picked(parts["nested_absmax"], blocks // state["nested_blocksize"])
            scales = _picked(parts["nested_quant_map"], scales) * outer + state["nested_offset"]
        table = _picked(parts["quant_map"], np.arange(16))
        ordered = np.unique(table)
        steps = np.diff(ordered, prepend=ordered[0], append=ordered[-1])
        gaps = np.maximum(steps[:-1], steps[1:])[np.searchsorted(ordered, table)]
        return DecodedRows(*(values.reshape(box.size[-2:]) for values in (table[codes], gaps[codes], scales)))


def _slab(tensor: Tensor, start: Index, length: int) -> Array:
    """tensor[*start[:-1], start[-1] : start[-1] + length]"""
    rest = tensor.words[len(start) :]
    return _read(tensor, Box((*start, *(0,) * len(rest)), (*(1,) * (len(start) - 1), length, *rest))).reshape(-1, *rest)


def _columns(tensor: Tensor, first: int, length: int) -> Array:
    return _read(tensor, Box((0, first), (tensor.words[0], length)))


def _whole(tensor: Tensor) -> Array:
    return _read(tensor, Box.whole(tensor.words))


def _read(tensor: Tensor, box: Box) -> Array:
    inside = all(at + size <= length for at, size, length in zip(box.start, box.size, tensor.words, strict=True))
    if not inside or not 0 < math.prod(box.size) <= 256 * _VALUES_AT_ONCE:
        raise ValueError(box)
    return tensor.read(box).reshape(box.size)


def _picked(vector: Tensor, indices: Array) -> Array:
    first = int(indices.min())
    return np.asarray(vector.dtype.decode(_slab(vector, (first,), int(indices.max()) - first + 1))[indices - first])


def _unpacked(words: Array, bits: int) -> Array:
    """Along the last axis, the lowest bits first."""
    fields = (words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32)) & ((1 << bits) - 1)
    return fields.reshape(*words.shape[:-1], -1).astype(np.int32)


def _gaps(dtype: Dtype, values: Array) -> Array:
    exponents = np.frexp(np.maximum(np.abs(values), 2.0 ** (1 - dtype.bias)))[1] - 1
    return np.asarray(np.ldexp(1.0, exponents - dtype.mantissa))
