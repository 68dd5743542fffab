"""The kernel for CPUs, compiled by numba. It works through a row in chunks that stay in the first-level cache."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from tapreport.tap.format.fingerprints import RAW, RAW_WORDS, SUMS
from tapreport.tap.format.hashing import GAMMA, LAST_SHIFT, ROUNDS
from tapreport.tap.format.scores import SCORE_WORDS, TIE

from .descs import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    HELD,
    INT32,
    INT64,
    ROW_MAP_HEAD,
    DescTable,
    OutputBuffers,
    TensorDesc,
    geometry_of_logits,
    kind_of,
    values_of,
)

F = TypeVar("F", bound=Callable[..., Any])

BACKEND = "numba"

_CHUNK = 1024
_GAMMA, _LAST_SHIFT = np.uint64(GAMMA), np.uint64(LAST_SHIFT)
(_SHIFT_1, _TIMES_1), (_SHIFT_2, _TIMES_2) = np.array(ROUNDS, np.uint64)
_MAGNITUDE, _INFINITY, _MINUS_INFINITY = np.uint32(0x7FFFFFFF), np.uint32(0x7F800000), np.uint32(0xFF800000)
_FINGERPRINT_BYTES, _FIELDS = RAW.itemsize, len(TensorDesc._fields)
_ADDRESS, _ROWS, _BLOCK_SIZE, _BLOCK_STRIDE, _ROW_STRIDE, _OUTER, _OUTER_STRIDE, _INNER, _INNER_STRIDE = range(9)
_FIRST, _MASKED, _COLUMN, _HELD_AT, _HASH_COLUMN = range(9, _FIELDS)


def fingerprint_tensor(tensor: Tensor, desc: TensorDesc, outputs: OutputBuffers, row_kind: int, rows: int) -> None:
    _fingerprint_one(tuple(desc), _words(tensor.dtype), outputs.addresses, row_kind)


def fingerprint_cache(table: DescTable, index: Tensor, outputs: OutputBuffers, row_kind: int, rows: int) -> None:
    where = table.address, len(table.descs), index.data_ptr()
    _fingerprint_many(where, _words(table.dtype), outputs.addresses, row_kind)


def hash_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    where = table.address, len(table.descs), index.data_ptr()
    _hash_many(where, index.numel(), table.dtype.itemsize, out.data_ptr() + start, columns)


def sum_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    where = table.address, len(table.descs), index.data_ptr()
    _sum_many(where, index.numel(), _words(table.dtype), out.data_ptr() + start, columns)


def score_tokens(logits: Tensor, token_ids: Tensor, plan: Tensor, out: Tensor) -> None:
    addresses = token_ids.data_ptr(), plan.data_ptr(), out.data_ptr()
    _score_rows(geometry_of_logits(logits), _words(logits.dtype), addresses)


@cache
def _words(dtype: torch.dtype) -> tuple[int, int, int]:
    return dtype.itemsize, kind_of(dtype), values_of(dtype, torch.device("cpu")).data_ptr()


def _compiled(function: F) -> F:
    options = {"nogil": True, "fastmath": {"reassoc", "nsz"}, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # there is nowhere to keep a cache
        return cast(F, numba.njit(**options)(function))


def _as_pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


_pointer = intrinsic(_as_pointer)


@_compiled
def _finalize(x: Any) -> Any:
    x = (x ^ (x >> _SHIFT_1)) * _TIMES_1
    x = (x ^ (x >> _SHIFT_2)) * _TIMES_2
    return x ^ (x >> _LAST_SHIFT)


@_compiled
def _copy(desc: Any, stride: int, target: Any) -> None:
    if stride == 1:
        for i in range(len(target)):
            target[i] = desc[i]
    else:
        for i in range(len(target)):
            target[i] = desc[i * stride]


@_compiled
def _load(desc: Any, row: int, size: int, start: int, words: Any) -> None:
    """Fills `words` with a row's elements from `start` on."""
    base = row // desc[_BLOCK_SIZE] * desc[_BLOCK_STRIDE] + row % desc[_BLOCK_SIZE] * desc[_ROW_STRIDE]
    inner, stride, done = desc[_INNER], desc[_INNER_STRIDE], 0
    while done < len(words):
        piece, offset = divmod(start + done, inner)
        part = words[done : done + inner - offset]
        at = _pointer(desc[_ADDRESS] + (base + piece * desc[_OUTER_STRIDE] + offset * stride) * size)
        span = (len(part) - 1) * stride + 1
        if size == 2:
            _copy(numba.carray(at, span, np.uint16), stride, part)
        elif size == 4:
            _copy(numba.carray(at, span, np.uint32), stride, part)
        elif size == 1:
            _copy(numba.carray(at, span, np.uint8), stride, part)
        else:
            _copy(numba.carray(at, span, np.uint64), stride, part)
        done += len(part)


@_compiled
def _store(words: Any, size: int, address: int) -> None:
    if size == 2:
        _copy(words, 1, numba.carray(_pointer(address), len(words), np.uint16))
    elif size == 4:
        _copy(words, 1, numba.carray(_pointer(address), len(words), np.uint32))
    elif size == 1:
        _copy(words, 1, numba.carray(_pointer(address), len(words), np.uint8))
    else:
        _copy(words, 1, numba.carray(_pointer(address), len(words), np.uint64))


@_compiled
def _hash(words: Any, first: int) -> Any:
    total, salt = np.uint64(0), np.uint64(first) * _GAMMA
    for i in range(len(words)):
        salt += _GAMMA
        total += _finalize(words[i] + salt)
    return total


@_compiled
def _decode(words: Any, kind: int, looked_up: int, values: Any) -> None:
    bits = values.view(np.uint32)
    if kind in (BFLOAT16, FLOAT32):
        shift = np.uint64(16 if kind == BFLOAT16 else 0)
        for i in range(len(words)):
            bits[i] = words[i] << shift
    elif kind == FLOAT64:
        _copy(words.view(np.float64), 1, values)
    elif kind == INT64:
        _copy(words.view(np.int64), 1, values)
    elif kind == INT32:
        for i in range(len(words)):
            values[i] = np.int32(words[i])
    else:
        table = numba.carray(_pointer(looked_up), 1 << 16, np.float32)
        for i in range(len(words)):
            values[i] = table[words[i]]


@_compiled
def _sketch(values: Any, first: int, masked: bool, signs: Any, totals: Any) -> None:
    """Adds a chunk to `totals`: the non-finite count, the peak, the sum of squares and the signed sums."""
    bits, bad, top = values.view(np.uint32), np.uint32(0), np.uint32(0)
    excused = _MINUS_INFINITY if masked else np.uint32(0)
    for i in range(len(bits)):
        finite = np.uint32(bits[i] & _MAGNITUDE) < _INFINITY
        bad = np.uint32(bad + np.uint32((not finite) & (bits[i] != excused)))
        bits[i] = bits[i] if finite else np.uint32(0)
        top = max(top, np.uint32(bits[i] & _MAGNITUDE))
    totals[0] += bad
    if top == 0:
        return
    peak, squares, salt = np.uint32(top).view(np.float32), np.float32(0), np.uint64(first) * _GAMMA
    for i in range(len(values)):
        salt += _GAMMA
        signs[i] = _finalize(salt)
    for i in range(len(values)):
        values[i] /= peak  # so that float32 neither overflows nor vanishes
        squares += values[i] * values[i]
    totals[1] = max(totals[1], peak)
    totals[2] += np.float64(peak) ** 2 * squares
    for j in range(SUMS):
        bit, total = np.uint32(1 << j), np.float32(0)
        for i in range(len(values)):
            total += -values[i] if np.uint32(signs[i] & bit) else values[i]
        totals[3 + j] += np.float64(peak) * total


@_compiled
def _fingerprint_row(desc: Any, index: Any, word: Any, outputs: Any, row_kind: int) -> None:
    (size, kind, looked_up), (row_map_at, fingerprints, columns, vectors, room) = word, outputs
    head = numba.carray(_pointer(row_map_at), (ROW_MAP_HEAD, 4), np.int64)
    row_map = numba.carray(_pointer(row_map_at), (ROW_MAP_HEAD + head[1, 0], 4), np.int64)[ROW_MAP_HEAD:]
    if not index and head[0, row_kind] != desc[_ROWS]:
        return
    width, held = desc[_OUTER] * desc[_INNER], head[0, HELD]
    fits = (desc[_HELD_AT] + width * size) * held <= room
    words, values, signs = np.empty(_CHUNK, np.uint64), np.empty(_CHUNK, np.float32), np.empty(_CHUNK, np.uint32)
    totals = np.empty(3 + SUMS, np.float64)
    for place in range(len(row_map)):
        row = row_map[place, row_kind]
        if index and row >= 0:
            row = numba.carray(_pointer(index + 8 * row), 1, np.int64)[0]
        if not 0 <= row < desc[_ROWS]:
            continue
        total, totals[:] = np.uint64(0), 0
        for start in range(0, width, _CHUNK):
            chunk = words[: width - start]
            _load(desc, row, size, start, chunk)
            total += _hash(chunk, desc[_FIRST] + start)
            if fits and row_map[place, HELD] >= 0:
                _store(chunk, size, vectors + desc[_HELD_AT] * held + (row_map[place, HELD] * width + start) * size)
            _decode(chunk, kind, looked_up, values[: len(chunk)])
            _sketch(values[: len(chunk)], desc[_FIRST] + start, desc[_MASKED] != 0, signs, totals)
        at = _pointer(fingerprints + (place * columns + desc[_COLUMN]) * _FINGERPRINT_BYTES)
        numba.carray(at, 1, np.uint64)[0] = total if total else np.uint64(1)
        out, peak = numba.carray(at, 2 * RAW_WORDS, np.float32)[2:], totals[1] if totals[1] else 1.0
        out[0], out[1], out[2], out[3 + SUMS] = totals[0], totals[1], np.sqrt(totals[2]) / peak, 0
        for j in range(3, 3 + SUMS):
            out[j] = totals[j] / peak


@_compiled
def _fingerprint_one(fields: Any, word: Any, outputs: Any, row_kind: int) -> None:
    desc = np.empty(_FIELDS, np.int64)
    for i in range(_FIELDS):
        desc[i] = fields[i]
    _fingerprint_row(desc, np.int64(0), word, outputs, row_kind)


@_compiled
def _fingerprint_many(where: Any, word: Any, outputs: Any, row_kind: int) -> None:
    descs = numba.carray(_pointer(where[0]), (where[1], _FIELDS), np.int64)
    for i in range(len(descs)):
        _fingerprint_row(descs[i], where[2], word, outputs, row_kind)


@_compiled
def _hash_many(where: Any, rows: int, size: int, out: int, columns: int) -> None:
    descs = numba.carray(_pointer(where[0]), (where[1], _FIELDS), np.int64)
    index = numba.carray(_pointer(where[2]), rows, np.int64)
    hashes = numba.carray(_pointer(out), (rows, columns), np.uint32)
    words = np.empty(_CHUNK, np.uint64)
    for i in range(len(descs)):
        desc = descs[i]
        width = desc[_OUTER] * desc[_INNER]
        for place in range(rows):
            total = np.uint64(0)
            if 0 <= index[place] < desc[_ROWS]:
                for start in range(0, width, _CHUNK):
                    _load(desc, index[place], size, start, words[: width - start])
                    total += _hash(words[: width - start], desc[_FIRST] + start)
                total = total if total else np.uint64(1)
            hashes[place, desc[_HASH_COLUMN]] = total


@_compiled
def _sum_many(where: Any, rows: int, word: Any, out: int, columns: int) -> None:
    descs = numba.carray(_pointer(where[0]), (where[1], _FIELDS), np.int64)
    index = numba.carray(_pointer(where[2]), rows, np.int64)
    sums = numba.carray(_pointer(out), (rows, columns), np.float32)
    for i in range(len(descs)):
        desc = descs[i]
        width = desc[_OUTER] * desc[_INNER]
        words, values, signs = np.empty(width, np.uint64), np.empty(width, np.float32), np.empty(width, np.float32)
        for j in range(width):
            signs[j] = -1 if _finalize(np.uint64(desc[_FIRST] + j + 1) * _GAMMA) & np.uint64(1) else 1
        for place in range(rows):
            total = np.float32(0)
            if 0 <= index[place] < desc[_ROWS]:
                _load(desc, index[place], word[0], 0, words)
                _decode(words, word[1], word[2], values)
                for j in range(width):
                    total += values[j] * signs[j]
            sums[place, desc[_HASH_COLUMN]] = total


@_compiled
def _score_rows(geometry: Any, word: Any, addresses: Any) -> None:
    address, rows, row_stride, width, stride = geometry
    desc = np.array([address, rows, 1, row_stride, 0, 1, 0, width, stride])
    plan = numba.carray(_pointer(addresses[1]), (rows, 2), np.float32)
    scores = numba.carray(_pointer(addresses[2]), (rows, SCORE_WORDS), np.float32)
    words, values = np.empty(width, np.uint64), np.empty(width, np.float32)
    for row in range(rows):
        _load(desc, row, word[0], 0, words)
        _decode(words, word[1], word[2], values)
        token = numba.carray(_pointer(addresses[0] + 8 * np.int64(plan[row, 0])), 1, np.int64)[0]
        logit, best, heat = values[token] if 0 <= token < width else np.float32(np.nan), values.max(), plan[row, 1]
        raw_total = total = total_above = count_above = 0.0
        for value in values:
            raw = np.exp(value - best)
            weight = raw if heat == 1 else np.exp((value - best) / heat)
            raw_total += raw
            total += weight
            if value > logit + np.float32(TIE):
                total_above += weight
                count_above += 1
        out = scores[row]
        out[0], out[1], out[2] = token, logit, best
        out[3], out[4], out[5], out[6] = raw_total, total, total_above, count_above
