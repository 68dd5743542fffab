"""How the Triton kernels find a row, load it and decode it.

Each lane of a program takes one vector of a row at a time: up to 8 neighbouring elements, in at most 16 bytes. With
`ALIGNED`, a vector is one load and costs no division. The host decides that, in `layout_of`.

Two habits keep Triton's interpreter working: loops are `while` loops, as 3.6's cannot take a `range` of tensors under
numpy 2.4, and a vector's mask is never made from a scalar's, which 3.9's mistakes for an integer.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import inspect
import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tapreport.tap.format import hashing
from tapreport.tap.kernels import descs

_OLDEST_TRITON = 3, 4  # which comes with torch 2.8
if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
    raise ImportError("they need Triton {}.{} or later, and this is {}".format(*_OLDEST_TRITON, triton.__version__))

PART = 16384  # the elements that one program takes of a wide row
LANES = 128
SIGNED_ELEMENTS = 1 << 21  # how far the table of signs reaches into an unsharded row

_GAMMA, _LAST_SHIFT = tl.constexpr(hashing.GAMMA), tl.constexpr(hashing.LAST_SHIFT)
_SHIFT_1, _TIMES_1, _SHIFT_2, _TIMES_2 = (tl.constexpr(number) for pair in hashing.ROUNDS for number in pair)
_BFLOAT16, _FLOAT16, _FLOAT32 = map(tl.constexpr, (descs.BFLOAT16, descs.FLOAT16, descs.FLOAT32))
_FLOAT64, _INT32, _INT64 = map(tl.constexpr, (descs.FLOAT64, descs.INT32, descs.INT64))
_FIELDS, _INDEX_ROW = map(tl.constexpr, (len(descs.TensorDesc._fields), descs.TensorDesc._fields.index("index_row")))
_WORDS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}


class RowLayout(NamedTuple):
    """A `TensorDesc` as the kernels take it. Strides count elements."""

    rows: int
    block_size: int
    block_stride: int
    row_stride: int
    width: int
    inner: int
    reciprocal: int  # 2**32 over `inner`, rounded up, or 0 for a row in one piece
    outer_stride: int
    inner_stride: int
    first: int


def vector_length(dtype: torch.dtype) -> int:
    return min(8, 16 // dtype.itemsize)


@cache
def constants(dtype: torch.dtype) -> dict[str, Any]:
    return {"WORD": _WORDS[dtype.itemsize], "KIND": descs.kind_of(dtype), "VECTOR": vector_length(dtype)}


@lru_cache(4096)
def layout_of(desc: descs.TensorDesc, dtype: torch.dtype, addresses: int = 0) -> tuple[RowLayout, bool]:
    """Also whether its rows are `ALIGNED`. `addresses` has the bits of any other tensors' with this layout."""
    vector, width, inner, outer_stride = vector_length(dtype), desc.width, desc.inner, desc.outer_stride
    if desc.outer == 1 or outer_stride == inner * desc.inner_stride:
        inner, outer_stride = width, 0
    reciprocal = -(-(1 << 32) // inner) if inner < width else 0
    aligned = (
        desc.inner_stride == 1
        and not (addresses | desc.address | desc.held_at) % (vector * dtype.itemsize)
        and not (desc.block_stride | desc.row_stride | outer_stride | inner | desc.first) % vector
        and desc.first + width <= SIGNED_ELEMENTS
        and (not reciprocal or width * inner < 1 << 32)  # or else the reciprocal is not exact
        and desc.outer * outer_stride + width < 1 << 31
    )
    shape = desc.rows, desc.block_size, desc.block_stride, desc.row_stride, width, inner
    return RowLayout(*shape, reciprocal, outer_stride, desc.inner_stride, desc.first), aligned


def kernel(function: Any) -> Any:
    """No argument is specialized, so that what is compiled in warm-up serves every later shape and address."""
    numbers = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=numbers)


@triton.jit
def at(address, TYPE: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@triton.jit
def finalize(x):
    x = (x ^ (x >> _SHIFT_1)) * _TIMES_1
    x = (x ^ (x >> _SHIFT_2)) * _TIMES_2
    return x ^ (x >> _LAST_SHIFT)


@triton.jit
def first_salts(starts):
    """For the vectors that start at these elements of the unsharded row."""
    return starts.to(tl.uint32).to(tl.uint64) * _GAMMA


@triton.jit
def advance_salts(firsts, ELEMENTS: tl.constexpr):
    """Adding is cheaper than multiplying anew."""
    return firsts + tl.full([], ELEMENTS, tl.uint64) * _GAMMA


@triton.jit
def salts_of(firsts, VECTOR: tl.constexpr):
    """[lanes] to [lanes, VECTOR]."""
    return firsts[:, None] + (tl.arange(1, VECTOR + 1).to(tl.uint64) * _GAMMA)[None, :]


@triton.jit
def sum_inside(terms, inside):
    """[lanes, VECTOR] to [lanes]."""
    if inside.shape[1] == 1:
        total = tl.where(tl.reshape(inside, [inside.shape[0]]), tl.sum(terms, 1), 0)
    else:
        total = tl.sum(tl.where(inside, terms, 0), 1)
    return total


@triton.jit
def desc_at(table, layer):
    return at(table, tl.int64) + layer * _FIELDS


@triton.jit
def indexed_row(desc, index, entries, entry, wanted):
    """The row that `index`, [index rows, entries], has for one layer and entry, or -1."""
    wanted &= (entry >= 0) & (entry < entries)
    return tl.load(at(index, tl.int64) + tl.load(desc + _INDEX_ROW, wanted, 0) * entries + entry, wanted, -1)


@triton.jit
def row_start(address, row, block_size, block_stride, row_stride, WORD: tl.constexpr):
    row, block_size = row.to(tl.uint32), block_size.to(tl.uint32)
    block = row // block_size
    return at(address, WORD) + (
        block.to(tl.int64) * block_stride + (row - block * block_size).to(tl.int64) * row_stride
    )


@triton.jit
def whole_vectors(starts, VECTOR: tl.constexpr):
    """[lanes] pointers to [lanes, VECTOR]. A start that is not a multiple of a vector's size would crash the GPU."""
    size: tl.constexpr = VECTOR * starts.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(starts[:, None] + tl.arange(0, VECTOR)[None, :], [1, size])


@triton.jit
def load(base, starts, end, strides, VECTOR: tl.constexpr, ALIGNED: tl.constexpr):
    """The [lanes, VECTOR] words from each of `starts` on, with 0 from element `end` on, and which lie before it."""
    inner, reciprocal, outer_stride, inner_stride = strides
    if ALIGNED:
        piece = tl.umulhi(starts.to(tl.uint32), reciprocal.to(tl.uint32)).to(tl.int32)
        pointers = whole_vectors(base + (piece * (outer_stride.to(tl.int32) - inner) + starts), VECTOR)
        inside = (starts < end)[:, None]
    else:
        own = tl.arange(0, VECTOR)[None, :]
        i, inner = (starts[:, None] + own).to(tl.uint32), inner.to(tl.uint32)
        offsets = (i // inner).to(tl.int64) * outer_stride + (i % inner).to(tl.int64) * inner_stride
        pointers = (base + tl.zeros_like(starts))[:, None] + offsets
        inside = own < (end - starts)[:, None]
    return tl.load(pointers, inside, 0), inside


@triton.jit
def decode(words, values, KIND: tl.constexpr):
    if KIND == _BFLOAT16:
        numbers = (words.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif KIND == _FLOAT16:
        numbers = words.to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == _FLOAT32:
        numbers = words.to(tl.float32, bitcast=True)
    elif KIND == _FLOAT64:
        numbers = words.to(tl.float64, bitcast=True).to(tl.float32)
    elif KIND == _INT32:
        numbers = words.to(tl.int32, bitcast=True).to(tl.float32)
    elif KIND == _INT64:
        numbers = words.to(tl.int64, bitcast=True).to(tl.float32)
    else:
        numbers = tl.load(at(values, tl.float32) + words.to(tl.int32))
    return numbers
