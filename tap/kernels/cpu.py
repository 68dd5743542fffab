"""The kernel for CPUs, compiled by numba. It works through a row in chunks that stay in the first-level cache."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from tapreport.tap.format.fingerprints import LARGEST, PACKED, SUMS, UNITS_PER_NORM
from tapreport.tap.format.hashing import GAMMA, LAST_SHIFT, ROUNDS
from tapreport.tap.format.scores import SCORE_WORDS, TIE

from .descs import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    HELD,
    INT32,
    INT64,
    LOGITS,
    ROW_MAP_HEAD,
    DescTable,
    OutputBuffers,
    TensorDesc,
    geometry_of_matrix,
    kind_of,
    values_of,
)
from .plain import top_logits

F = TypeVar("F", bound=Callable[..., Any])

BACKEND = "numba"

_CHUNK = 1024
_GAMMA, _LAST_SHIFT = np.uint64(GAMMA), np.uint64(LAST_SHIFT)
(_SHIFT_1, _TIMES_1), (_SHIFT_2, _TIMES_2) = np.array(ROUNDS, np.uint64)
_MAGNITUDE, _INFINITY, _MINUS_INFINITY = np.uint32(0x7FFFFFFF), np.uint32(0x7F800000), np.uint32(0xFF800000)
_FINGERPRINT_BYTES, _FIELDS = PACKED.itemsize, len(TensorDesc._fields)
_ADDRESS, _ROWS, _BLOCK_SIZE, _BLOCK_STRIDE, _ROW_STRIDE, _OUTER, _OUTER_STRIDE, _INNER, _INNER_STRIDE = range(9)
_FIRST, _MASKED, _COLUMN, _HELD_AT, _HASH_COLUMN, _INDEX_ROW = range(9, _FIELDS)


def fingerprint_tensor(tensor: Tensor, desc: TensorDesc, outputs: OutputBuffers, row_kind: int, rows: int) -> None:
    _fingerprint_one(tuple(desc), _words(tensor.dtype), outputs.addresses, row_kind)


def fingerprint_cache(
    table: DescTable, index: Tensor, outputs: OutputBuffers, row_kind: int, rows: int, cells: Tensor | None = None
) -> None:
    _fingerprint_many(_where(table, index, rows, cells), _words(table.dtype), outputs.addresses, row_kind)


def hash_cache(
    table: DescTable, index: Tensor, out: Tensor, start: int, columns: int, cells: Tensor | None = None
) -> None:
    _hash_many(_where(table, index, index.shape[-1], cells), table.dtype.itemsize, out.data_ptr() + start, columns)


def sum_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    _sum_many(_where(table, index, index.shape[-1], None), _words(table.dtype), out.data_ptr() + start, columns)


def fingerprint_logits(
    logits: Tensor, desc: TensorDesc, outputs: OutputBuffers, rows: int, ids: Tensor, values: Tensor
) -> None:
    fingerprint_tensor(logits, desc, outputs, LOGITS, rows)
    top_logits(logits, ids, values)


def score_tokens(logits: Tensor, token_ids: Tensor, plan: Tensor, out: Tensor) -> None:
    addresses = token_ids.data_ptr(), plan.data_ptr(), out.data_ptr()
    _score_rows(geometry_of_matrix(logits), _words(logits.dtype), addresses)


def _where(table: DescTable, index: Tensor, rows: int, cells: Tensor | None) -> tuple[int, ...]:
    """The address and the length of the table, of a row of the index, and of the cells, with 0 for all of them."""
    layers = len(table.descs)
    wanted = (0, rows * layers) if cells is None else (cells.data_ptr(), len(cells))
    return table.address, layers, index.data_ptr(), index.shape[-1], *wanted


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
def _pack(total: Any, totals: Any, address: int) -> None:
    """Writes a `fingerprints.PACKED`."""
    at, norm = _pointer(address), np.sqrt(totals[2])
    numba.carray(at, 1, np.uint64)[0] = total if total else np.uint64(1)
    numba.carray(at, 3, np.float32)[2] = min(norm, LARGEST)
    halves = numba.carray(at, _FINGERPRINT_BYTES // 2, np.int16)
    peak = np.int64(np.float32(totals[1] / norm if norm else 1).view(np.uint32))
    halves[6] = (peak - (112 << 23) + 0xFFF + (peak >> 13 & 1)) >> 13  # as a float16, which numba lacks
    for j in range(SUMS):
        halves[7 + j] = max(-32767, min(np.rint(totals[3 + j] / norm * UNITS_PER_NORM), 32767)) if norm else 0
    halves[7 + SUMS] = np.int64(min(totals[0], 65535))


@_compiled
def _row_map(address: int) -> Any:
    count = numba.carray(_pointer(address), (ROW_MAP_HEAD, 4), np.int64)[1, 0]
    return numba.carray(_pointer(address), (ROW_MAP_HEAD + count, 4), np.int64)


@_compiled
def _workspace() -> Any:
    chunks = np.empty(_CHUNK, np.uint64), np.empty(_CHUNK, np.float32), np.empty(_CHUNK, np.uint32)
    return (*chunks, np.empty(3 + SUMS, np.float64))


@_compiled
def _fingerprint_row(desc: Any, row: int, place: int, word: Any, outputs: Any, workspace: Any) -> None:
    if not 0 <= row < desc[_ROWS]:
        return
    (size, kind, looked_up), (row_map_at, fingerprints, columns, vectors, room) = word, outputs
    (words, values, signs, totals), row_map = workspace, _row_map(row_map_at)
    width, held, slot = desc[_OUTER] * desc[_INNER], row_map[0, HELD], row_map[ROW_MAP_HEAD + place, HELD]
    is_kept = slot >= 0 and (desc[_HELD_AT] + width * size) * held <= room
    total, totals[:] = np.uint64(0), 0
    for start in range(0, width, _CHUNK):
        chunk = words[: width - start]
        _load(desc, row, size, start, chunk)
        total += _hash(chunk, desc[_FIRST] + start)
        if is_kept:
            _store(chunk, size, vectors + desc[_HELD_AT] * held + (slot * width + start) * size)
        _decode(chunk, kind, looked_up, values[: len(chunk)])
        _sketch(values[: len(chunk)], desc[_FIRST] + start, desc[_MASKED] != 0, signs, totals)
    _pack(total, totals, fingerprints + (place * columns + desc[_COLUMN]) * _FINGERPRINT_BYTES)


@_compiled
def _as_array(fields: Any) -> Any:
    desc = np.zeros(_FIELDS, np.int64)
    for i in range(len(fields)):
        desc[i] = fields[i]
    return desc


@_compiled
def _fingerprint_one(fields: Any, word: Any, outputs: Any, row_kind: int) -> None:
    desc, row_map, workspace = _as_array(fields), _row_map(outputs[0]), _workspace()
    if row_map[0, row_kind] == desc[_ROWS]:
        for place in range(len(row_map) - ROW_MAP_HEAD):
            _fingerprint_row(desc, row_map[ROW_MAP_HEAD + place, row_kind], place, word, outputs, workspace)


@_compiled
def _cell(where: Any, number: int) -> Any:
    """Its tensor's desc, and which of that tensor's rows it is."""
    table, layers, _, _, cells, count = where
    nth, layer = divmod(numba.carray(_pointer(cells), count, np.int64)[number] if cells else number, layers)
    return numba.carray(_pointer(table), (layers, _FIELDS), np.int64)[layer], nth


@_compiled
def _indexed_row(where: Any, desc: Any, entry: int) -> Any:
    """-1 for an entry or a row that does not exist."""
    index, entries = where[2], where[3]
    if not 0 <= entry < entries:
        return -1
    row = numba.carray(_pointer(index + 8 * (desc[_INDEX_ROW] * entries + entry)), 1, np.int64)[0]
    return row if 0 <= row < desc[_ROWS] else -1


@_compiled
def _fingerprint_many(where: Any, word: Any, outputs: Any, row_kind: int) -> None:
    entries, workspace = _row_map(outputs[0])[ROW_MAP_HEAD:, row_kind], _workspace()
    for number in range(where[5]):
        desc, place = _cell(where, number)
        if place < len(entries):
            _fingerprint_row(desc, _indexed_row(where, desc, entries[place]), place, word, outputs, workspace)


@_compiled
def _hash_many(where: Any, size: int, out: int, columns: int) -> None:
    hashes, words = numba.carray(_pointer(out), (where[3], columns), np.uint32), np.empty(_CHUNK, np.uint64)
    for number in range(where[5]):
        desc, entry = _cell(where, number)
        total, width, row = np.uint64(0), desc[_OUTER] * desc[_INNER], _indexed_row(where, desc, entry)
        for start in range(0, width if row >= 0 else 0, _CHUNK):
            _load(desc, row, size, start, words[: width - start])
            total += _hash(words[: width - start], desc[_FIRST] + start)
        hashes[entry, desc[_HASH_COLUMN]] = total


@_compiled
def _sum_many(where: Any, word: Any, out: int, columns: int) -> None:
    sums, layout = numba.carray(_pointer(out), (where[3], columns), np.float32), _cell(where, 0)[0]
    width = layout[_OUTER] * layout[_INNER]
    words, values, signs = np.empty(width, np.uint64), np.empty(width, np.float32), np.empty(width, np.float32)
    for j in range(width):
        signs[j] = -1 if _finalize(np.uint64(layout[_FIRST] + j + 1) * _GAMMA) & np.uint64(1) else 1
    for number in range(where[5]):
        desc, entry = _cell(where, number)
        total, row = np.float32(0), _indexed_row(where, desc, entry)
        if row >= 0:
            _load(desc, row, word[0], 0, words)
            _decode(words, word[1], word[2], values)
            for j in range(width):
                total += values[j] * signs[j]
        sums[entry, desc[_HASH_COLUMN]] = total


@_compiled
def _score_rows(fields: Any, word: Any, addresses: Any) -> None:
    desc = _as_array(fields)
    rows, width = desc[_ROWS], desc[_INNER]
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
