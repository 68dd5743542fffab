"""The kernel for GPUs, in Triton. One program takes one row of one tensor.

No argument is specialized, so that a dtype's kernels, compiled in warm-up, serve every later shape.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import inspect
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapreport.tap.format import fingerprints, hashing, scores

from . import descs
from .descs import DescTable, OutputBuffers, TensorDesc, geometry_of_logits, kind_of, values_of

BACKEND = "triton"
WARPS = 8
_BLOCK = tl.constexpr(512)
_SUMS, _FINGERPRINT_BYTES = tl.constexpr(fingerprints.SUMS), tl.constexpr(fingerprints.RAW.itemsize)
_GAMMA, _LAST_SHIFT = tl.constexpr(hashing.GAMMA), tl.constexpr(hashing.LAST_SHIFT)
_SHIFT_1, _TIMES_1, _SHIFT_2, _TIMES_2 = (tl.constexpr(number) for pair in hashing.ROUNDS for number in pair)
_FIELDS, _HEAD, _HELD = map(tl.constexpr, (len(TensorDesc._fields), descs.ROW_MAP_HEAD, descs.HELD))
_BFLOAT16, _FLOAT16, _FLOAT32 = map(tl.constexpr, (descs.BFLOAT16, descs.FLOAT16, descs.FLOAT32))
_FLOAT64, _INT32, _INT64 = map(tl.constexpr, (descs.FLOAT64, descs.INT32, descs.INT64))
_LOGITS_BLOCK, _SCORE_WORDS, _TIE = map(tl.constexpr, (4096, scores.SCORE_WORDS, scores.TIE))
_WORDS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32, 8: tl.uint64}


def fingerprint_tensor(tensor: Tensor, desc: TensorDesc, outputs: OutputBuffers, row_kind: int, rows: int) -> None:
    fingerprint_one[(rows,)](
        *desc[:-1], *_outputs(outputs, tensor), row_kind, **constants(tensor.dtype), num_warps=WARPS
    )


def fingerprint_cache(table: DescTable, index: Tensor, outputs: OutputBuffers, row_kind: int, rows: int) -> None:
    where = table.address, index.data_ptr(), *_outputs(outputs, table.views[0])
    fingerprint_many[(rows, len(table.descs))](*where, row_kind, **constants(table.dtype), num_warps=WARPS)


def hash_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    where = table.address, index.data_ptr(), out.data_ptr() + start, columns
    hash_many[(index.numel(), len(table.descs))](*where, WORD=_WORDS[table.dtype.itemsize], num_warps=WARPS // 2)


def sum_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    values = values_of(table.dtype, index.device).data_ptr()
    where = table.address, index.data_ptr(), out.data_ptr() + start, columns, values
    sum_many[(index.numel(), len(table.descs))](*where, **constants(table.dtype), num_warps=WARPS // 2)


def score_tokens(logits: Tensor, token_ids: Tensor, plan: Tensor, out: Tensor) -> None:
    address, rows, *strides = geometry_of_logits(logits)
    others = (each.data_ptr() for each in (token_ids, plan, out, values_of(logits.dtype, logits.device)))
    score_rows[(rows,)](address, *strides, *others, **constants(logits.dtype), num_warps=WARPS)


def constants(dtype: torch.dtype) -> dict[str, Any]:
    return {"WORD": _WORDS[dtype.itemsize], "KIND": kind_of(dtype)}


def _outputs(to: OutputBuffers, like: Tensor) -> tuple[int, ...]:
    return *to.addresses, values_of(like.dtype, like.device).data_ptr()


def _kernel(function: Any) -> Any:
    numbers = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=numbers)


@triton.jit
def _at(address, TYPE: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@triton.jit
def _finalize(x):
    x = (x ^ (x >> _SHIFT_1)) * _TIMES_1
    x = (x ^ (x >> _SHIFT_2)) * _TIMES_2
    return x ^ (x >> _LAST_SHIFT)


@triton.jit
def _salts(indices):
    return (indices + 1).to(tl.uint64) * _GAMMA


@triton.jit
def _row(desc, row, WORD: tl.constexpr):
    address, _, block_size, block_stride, row_stride = desc[0], desc[1], desc[2], desc[3], desc[4]
    return _at(address, WORD) + (row // block_size * block_stride + row % block_size * row_stride)


@triton.jit
def _load(desc, base, i, inside):
    outer_stride, inner, inner_stride = desc[6], desc[7].to(tl.int32), desc[8]
    return tl.load(
        base + ((i // inner).to(tl.int64) * outer_stride + (i % inner).to(tl.int64) * inner_stride), inside, 0
    )


@triton.jit
def _decode(words, values, KIND: tl.constexpr):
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
        numbers = tl.load(_at(values, tl.float32) + words.to(tl.int32))
    return numbers


@triton.jit
def _total(hashes):
    total = tl.sum(hashes, 0)
    return total + (total == 0).to(tl.uint64)  # 0 is kept for "not taken"


@triton.jit
def _fingerprint_row(desc, row, place, outputs, WORD: tl.constexpr, KIND: tl.constexpr):
    """Two passes, as the sums are in units of the peak."""
    first, masked, column, held_at = desc[9], desc[10], desc[11], desc[12]
    row_map, records, columns, vectors, room, values = outputs
    width, size = (desc[5] * desc[7]).to(tl.int32), WORD.primitive_bitwidth // 8
    held, slot = tl.load(_at(row_map, tl.int64) + _HELD), tl.load(_at(row_map, tl.int64) + (_HEAD + place) * 4 + _HELD)
    kept_width = tl.where((slot >= 0) & ((held_at + width.to(tl.int64) * size) * held <= room), width, 0)
    kept = _at(vectors + held_at * held, WORD) + slot * width
    base = _row(desc, row, WORD)

    hashes, bad, peaks = tl.zeros([_BLOCK], tl.uint64), tl.zeros([_BLOCK], tl.int32), tl.zeros([_BLOCK], tl.float32)
    for start in range(0, width, _BLOCK):
        i = start + tl.arange(0, _BLOCK)
        words = _load(desc, base, i, i < width)
        tl.store(kept + i, words, i < kept_width)
        hashes += tl.where(i < width, _finalize(words.to(tl.uint64) + _salts(first + i)), 0)
        numbers = tl.where(i < width, _decode(words, values, KIND), 0.0)
        finite = tl.abs(numbers) < float("inf")
        bad += tl.where(finite, 0, tl.where(numbers == float("-inf"), 1 - masked.to(tl.int32), 1))
        peaks = tl.maximum(peaks, tl.where(finite, tl.abs(numbers), 0.0))
    peak = tl.max(peaks, 0)

    j = tl.arange(0, _SUMS)
    squares, sums = tl.zeros([_BLOCK], tl.float32), tl.zeros([_SUMS, _BLOCK], tl.float32)
    for start in range(0, width, _BLOCK):
        i = start + tl.arange(0, _BLOCK)
        numbers = tl.where(i < width, _decode(_load(desc, base, i, i < width), values, KIND), 0.0)
        numbers = tl.div_rn(tl.where(tl.abs(numbers) < float("inf"), numbers, 0.0), tl.where(peak == 0, 1.0, peak))
        signs = _finalize(_salts(first + i)).to(tl.int32)
        squares += numbers * numbers
        sums += tl.where(((signs[None, :] >> j[:, None]) & 1) == 0, numbers[None, :], -numbers[None, :])

    record = records + (place * columns + column) * _FINGERPRINT_BYTES
    tl.store(_at(record, tl.uint64), _total(hashes))
    floats = _at(record, tl.float32) + 2
    tl.store(floats, tl.sum(bad, 0).to(tl.float32))
    tl.store(floats + 1, peak)
    tl.store(floats + 2, tl.sqrt(tl.sum(squares, 0)))
    tl.store(floats + 3 + j, tl.sum(sums, 1))


@triton.jit
def _desc(table, number):
    at = _at(table, tl.int64) + number * _FIELDS
    shape = (tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))
    row = (tl.load(at + 5), tl.load(at + 6), tl.load(at + 7), tl.load(at + 8))
    return shape + row + (tl.load(at + 9), tl.load(at + 10), tl.load(at + 11), tl.load(at + 12), tl.load(at + 13))


@triton.jit
def _mapped(row_map, place, row_kind):
    head = _at(row_map, tl.int64)
    return tl.load(head + (_HEAD + place) * 4 + row_kind, place < tl.load(head + 4), -1)


@_kernel
def fingerprint_one(
    address: tl.int64,
    rows: tl.int64,
    block_size: tl.int64,
    block_stride: tl.int64,
    row_stride: tl.int64,
    outer: tl.int64,
    outer_stride: tl.int64,
    inner: tl.int64,
    inner_stride: tl.int64,
    first: tl.int64,
    masked: tl.int64,
    column: tl.int64,
    held_at: tl.int64,
    row_map: tl.int64,
    records: tl.int64,
    columns: tl.int64,
    vectors: tl.int64,
    room: tl.int64,
    values: tl.int64,
    row_kind: tl.int64,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
):
    place = tl.program_id(0).to(tl.int64)
    row = _mapped(row_map, place, row_kind)
    if (row >= 0) & (row < rows) & (tl.load(_at(row_map, tl.int64) + row_kind) == rows):
        shape = (address, rows, block_size, block_stride, row_stride, outer, outer_stride, inner, inner_stride)
        outputs = (row_map, records, columns, vectors, room, values)
        _fingerprint_row(shape + (first, masked, column, held_at), row, place, outputs, WORD, KIND)  # noqa: RUF005


@_kernel
def fingerprint_many(
    table: tl.int64,
    index: tl.int64,
    row_map: tl.int64,
    records: tl.int64,
    columns: tl.int64,
    vectors: tl.int64,
    room: tl.int64,
    values: tl.int64,
    row_kind: tl.int64,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
):
    place, desc = tl.program_id(0).to(tl.int64), _desc(table, tl.program_id(1))
    entry = _mapped(row_map, place, row_kind)
    row = tl.load(_at(index, tl.int64) + entry, entry >= 0, -1)
    if (row >= 0) & (row < desc[1]):
        _fingerprint_row(desc, row, place, (row_map, records, columns, vectors, room, values), WORD, KIND)


@_kernel
def hash_many(table: tl.int64, index: tl.int64, out: tl.int64, columns: tl.int64, WORD: tl.constexpr):
    place, desc = tl.program_id(0).to(tl.int64), _desc(table, tl.program_id(1))
    row = tl.load(_at(index, tl.int64) + place)
    there = (row >= 0) & (row < desc[1])
    width, base = tl.where(there, desc[5] * desc[7], 0).to(tl.int32), _row(desc, row, WORD)
    hashes = tl.zeros([_BLOCK], tl.uint64)
    for start in range(0, width, _BLOCK):
        i = start + tl.arange(0, _BLOCK)
        words = _load(desc, base, i, i < width)
        hashes += tl.where(i < width, _finalize(words.to(tl.uint64) + _salts(desc[9] + i)), 0)
    tl.store(_at(out, tl.uint32) + place * columns + desc[13], tl.where(there, _total(hashes), 0).to(tl.uint32))


@_kernel
def sum_many(
    table: tl.int64,
    index: tl.int64,
    out: tl.int64,
    columns: tl.int64,
    values: tl.int64,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
):
    place, desc = tl.program_id(0).to(tl.int64), _desc(table, tl.program_id(1))
    row = tl.load(_at(index, tl.int64) + place)
    width, base = tl.where((row >= 0) & (row < desc[1]), desc[5] * desc[7], 0).to(tl.int32), _row(desc, row, WORD)
    sums = tl.zeros([_BLOCK], tl.float32)
    for start in range(0, width, _BLOCK):
        i = start + tl.arange(0, _BLOCK)
        numbers = tl.where(i < width, _decode(_load(desc, base, i, i < width), values, KIND), 0.0)
        sums += tl.where((_finalize(_salts(desc[9] + i)).to(tl.int32) & 1) == 0, numbers, -numbers)
    tl.store(_at(out, tl.float32) + place * columns + desc[13], tl.sum(sums, 0))


@triton.jit
def _logits(base, i, stride, width, values, KIND: tl.constexpr):
    """-inf outside the vocabulary."""
    inside = (i >= 0) & (i < width)
    return tl.where(inside, _decode(tl.load(base + i.to(tl.int64) * stride, inside, 0), values, KIND), float("-inf"))


@_kernel
def score_rows(
    address: tl.int64,
    row_stride: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    token_ids: tl.int64,
    plan: tl.int64,
    out: tl.int64,
    values: tl.int64,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    base, own = _at(address, WORD) + row * row_stride, _at(plan, tl.float32) + 2 * row
    token, heat = tl.load(_at(token_ids, tl.int64) + tl.load(own).to(tl.int64)), tl.load(own + 1)
    logit = tl.where((token >= 0) & (token < width), _logits(base, token, stride, width, values, KIND), float("nan"))
    bests = tl.full([_LOGITS_BLOCK], float("-inf"), tl.float32)
    for start in range(0, width.to(tl.int32), _LOGITS_BLOCK):
        bests = tl.maximum(bests, _logits(base, start + tl.arange(0, _LOGITS_BLOCK), stride, width, values, KIND))
    best = tl.max(bests, 0)

    raw, sums = tl.zeros([_LOGITS_BLOCK], tl.float32), tl.zeros([_LOGITS_BLOCK], tl.float32)
    sums_above, counts = tl.zeros([_LOGITS_BLOCK], tl.float32), tl.zeros([_LOGITS_BLOCK], tl.float32)
    for start in range(0, width.to(tl.int32), _LOGITS_BLOCK):
        numbers = _logits(base, start + tl.arange(0, _LOGITS_BLOCK), stride, width, values, KIND)
        weights, above = tl.exp((numbers - best) / heat), numbers > logit + _TIE
        raw += tl.exp(numbers - best)
        sums += weights
        sums_above += tl.where(above, weights, 0.0)
        counts += tl.where(above, 1.0, 0.0)

    score = _at(out, tl.float32) + row * _SCORE_WORDS
    tl.store(score, token.to(tl.float32))
    tl.store(score + 1, logit)
    tl.store(score + 2, best)
    tl.store(score + 3, tl.sum(raw, 0))
    tl.store(score + 4, tl.sum(sums, 0))
    tl.store(score + 5, tl.sum(sums_above, 0))
    tl.store(score + 6, tl.sum(counts, 0))
