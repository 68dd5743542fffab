"""Fingerprints in Triton. One program takes one row, or one part of a wide row, and reads it once."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tapreport.tap.format import fingerprints, hashing
from tapreport.tap.kernels import descs
from tapreport.tap.kernels.descs import DescTable, OutputBuffers, TensorDesc, upload, values_of

from .rows import (
    LANES,
    PART,
    SIGNED_ELEMENTS,
    advance_salts,
    at,
    constants,
    decode,
    desc_at,
    finalize,
    first_salts,
    indexed_row,
    kernel,
    layout_of,
    load,
    row_start,
    salts_of,
    sum_inside,
    whole_vectors,
)

MOST_PARTS = 64
_NARROW = 4096  # up to this width, one warp takes a cache row
# A part's 32-bit words: its hash and its record's address, two each, then its count, peak and norm, and its sums.
_PARTIAL_WORDS = 8 + fingerprints.SUMS

_MOST_PARTS, _WORDS_OF_PARTIAL, _SUMS = map(tl.constexpr, (MOST_PARTS, _PARTIAL_WORDS, fingerprints.SUMS))
_RECORD_BYTES, _UNITS_PER_NORM = tl.constexpr(fingerprints.PACKED.itemsize), tl.constexpr(fingerprints.UNITS_PER_NORM)
_LARGEST, _HEAD, _HELD = map(tl.constexpr, (fingerprints.LARGEST, descs.ROW_MAP_HEAD, descs.HELD))
_LOOKED_UP = tl.constexpr(descs.LOOKED_UP)
_COLUMN, _HELD_AT = (tl.constexpr(TensorDesc._fields.index(name)) for name in ("column", "held_at"))
# A peak outside these bounds could overflow a sum of squares, or vanish in it. Such a row is read again, scaled.
_HIGH, _LOW, _SCALE_DOWN, _SCALE_UP = map(tl.constexpr, (2.0**40, 2.0**-40, 2.0**-80, 2.0**96))


def fingerprint_tensor(
    tensor: Tensor, desc: TensorDesc, outputs: OutputBuffers, row_kind: int, rows: int, maxima: int = 0
) -> None:
    """At the address `maxima`, it also leaves what `logits.find_maxima` would, for the rows that it takes."""
    _launch(tensor, desc, 0, (0, 1, 0, 0, 0), outputs, row_kind, rows, LANES, maxima)


def fingerprint_cache(
    table: DescTable, index: Tensor, outputs: OutputBuffers, row_kind: int, rows: int, cells: Tensor | None = None
) -> None:
    desc, layers = table.descs[0], len(table.descs)
    where = table.address, layers, index.data_ptr(), index.shape[-1], 0 if cells is None else cells.data_ptr()
    count, lanes = rows * layers if cells is None else len(cells), 32 if desc.width <= _NARROW else LANES
    _launch(table.views[0], desc, table.address_bits, where, outputs, row_kind, count, lanes, 0)


def _launch(
    like: Tensor,
    desc: TensorDesc,
    address_bits: int,
    where: tuple[int, ...],
    outputs: OutputBuffers,
    row_kind: int,
    cells: int,
    lanes: int,
    maxima: int,
) -> None:
    dtype, device = like.dtype, like.device
    layout, aligned = layout_of(desc, dtype, address_bits)
    part = PART * -(-layout.width // (PART * MOST_PARTS))
    parts = -(-layout.width // part)
    # From the caching allocator, which is right on any stream and under a graph's capture.
    partials = torch.empty(cells * parts * _PARTIAL_WORDS, dtype=torch.int32, device=device) if parts > 1 else None
    fingerprint_rows[(cells, parts)](
        *(desc.address, *layout, desc.masked, desc.column, desc.held_at, *where, row_kind, *outputs.addresses),
        *(values_of(dtype, device).data_ptr(), _signs(device).data_ptr(), part),
        *(0 if partials is None else partials.data_ptr(), maxima),
        **constants(dtype),
        ALIGNED=aligned,
        LANES=lanes,
        num_warps=lanes // 32,
    )
    if partials is not None:
        join_parts[(cells,)](partials.data_ptr(), parts, num_warps=1)


@cache
def _signs(device: torch.device) -> Tensor:
    """Each element's 16 signs. Looking them up takes fewer instructions than computing them."""
    bits = hashing.finalize(hashing.salts(np.arange(SIGNED_ELEMENTS))).astype("<u2")
    return upload(torch.from_numpy(bits.view(np.int16)), device)


@triton.jit
def _add_negated(sums, numbers, signs, VECTOR: tl.constexpr):
    """Adds to each of [sums, lanes] the numbers that it negates.

    One element at a time keeps a lane's sums in 16 registers. The compiler folds the sum that picks the element.
    """
    bits, elements = numbers.to(tl.int32, bitcast=True), tl.arange(0, VECTOR)[None, :]
    for element in tl.static_range(VECTOR):
        number = tl.sum(tl.where(elements == element, bits, 0), 1).to(tl.float32, bitcast=True)
        sign = tl.sum(tl.where(elements == element, signs, 0), 1)
        sums = tl.where((sign[None, :] & (1 << tl.arange(0, _SUMS))[:, None]) != 0, sums + number[None, :], sums)
    return sums


@triton.jit
def _read(
    row,
    extras,
    KIND: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGNED: tl.constexpr,
    LANES: tl.constexpr,
    AGAIN: tl.constexpr,
):
    """One pass over a part: its hash or its non-finite count, its peak, and its norm and sums in units of that.

    The first pass also keeps the vector and the maxima, and its sketch is right for finite numbers of a usual size.
    Reading `AGAIN` sets non-finite numbers aside, and scales the others.
    """
    base, start, end, strides, first, values, signs = row
    lanes = tl.arange(0, LANES)
    firsts, tally = first_salts(first + start + lanes * VECTOR), tl.zeros([LANES], tl.int32 if AGAIN else tl.uint64)
    peaks, bests = tl.zeros([LANES], tl.float32), tl.full([LANES], float("-inf"), tl.float32)
    squares, totals = tl.zeros([LANES, VECTOR], tl.float32), tl.zeros([LANES], tl.float32)
    negated = tl.zeros([_SUMS, LANES], tl.float32)
    while start < end:
        starts = start + lanes * VECTOR
        words, inside = load(base, starts, end, strides, VECTOR, ALIGNED)
        numbers = decode(words, values, KIND)
        salts, firsts = salts_of(firsts, VECTOR), advance_salts(firsts, LANES * VECTOR)
        if KIND == _LOOKED_UP:  # the word 0 is not the number 0 in every type
            numbers = tl.where(inside, numbers, 0.0)
        if ALIGNED:
            pairs = tl.load(whole_vectors(at(signs, tl.uint32) + ((first + starts) >> 1), VECTOR // 2), inside, 0)
            bits = tl.reshape(tl.join(pairs, pairs >> 16), [LANES, VECTOR])
        else:
            bits = finalize(salts).to(tl.uint32)
        if AGAIN:
            scale, excused = extras
            is_finite = tl.abs(numbers) < float("inf")
            tally += tl.sum(tl.where(is_finite | (numbers == excused), 0, 1), 1)
            numbers = tl.where(is_finite, numbers * scale, 0.0)
        else:
            kept, kept_end = extras[0], extras[1]
            tally += sum_inside(finalize(words.to(tl.uint64) + salts), inside)
            if ALIGNED:
                tl.store(whole_vectors(kept + starts, VECTOR), words, (starts < kept_end)[:, None])
                bests = tl.where(starts < end, tl.maximum(bests, tl.max(numbers, 1)), bests)
            else:
                each = starts[:, None] + tl.arange(0, VECTOR)[None, :]
                tl.store(kept + each, words, each < kept_end)
                bests = tl.maximum(bests, tl.max(tl.where(inside, numbers, float("-inf")), 1))
        peaks = tl.maximum(peaks, tl.max(tl.abs(numbers), 1))
        squares = tl.fma(numbers, numbers, squares)
        totals += tl.sum(numbers, 1)
        negated = _add_negated(negated, numbers, bits, VECTOR)
        start += LANES * VECTOR

    by_lane, peak = tl.sum(squares, 1), tl.max(peaks, 0)
    if not AGAIN:
        tl.store(extras[2] + lanes, tl.where(by_lane != by_lane, float("nan"), bests), lanes < extras[3])
    sums = tl.sum(totals[None, :] - 2 * negated, 1)
    per_peak = 1.0 / tl.where(peak == 0, 1.0, peak)
    return tl.sum(tally, 0), peak, tl.sqrt(tl.sum(by_lane, 0)) * per_peak, sums * per_peak


@triton.jit
def _scale_for(peak):
    """An infinite peak says nothing about the finite numbers."""
    is_high, is_low = (peak > _HIGH) & (peak < float("inf")), (peak < _LOW) & (peak > 0)
    return tl.where(is_high, _SCALE_DOWN, tl.where(is_low, _SCALE_UP, 1.0))


@triton.jit
def _store_record(record, total, bad, peak, norm, sums):
    """A `fingerprints.PACKED`. `norm` and `sums` are in units of `peak`."""
    ratio = tl.maximum(norm, 1.0)
    tl.store(at(record, tl.uint64), total + (total == 0).to(tl.uint64))  # 0 is kept for "not taken"
    tl.store(at(record, tl.float32) + 2, tl.minimum(norm * peak, _LARGEST))
    tl.store(at(record, tl.float16) + 6, (1.0 / ratio).to(tl.float16))
    units = tl.minimum(tl.maximum(tl.floor(sums * (_UNITS_PER_NORM / ratio) + 0.5), -32767.0), 32767.0)
    tl.store(at(record, tl.int16) + 7 + tl.arange(0, _SUMS), units.to(tl.int16))
    tl.store(at(record, tl.uint16) + 7 + _SUMS, tl.minimum(bad, 65535).to(tl.uint16))


@kernel
def fingerprint_rows(
    address: tl.int64,
    rows: tl.int64,
    block_size: tl.int64,
    block_stride: tl.int64,
    row_stride: tl.int64,
    width: tl.int32,
    inner: tl.int32,
    reciprocal: tl.int64,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    first: tl.int32,
    masked: tl.int32,
    column: tl.int64,
    held_at: tl.int64,
    table: tl.int64,  # 0 for a single tensor. Otherwise it has each layer's address, column and held_at
    layers: tl.int32,
    index: tl.int64,
    entries: tl.int64,
    cells: tl.int64,
    row_kind: tl.int32,
    row_map: tl.int64,
    records: tl.int64,
    columns: tl.int64,
    vectors: tl.int64,
    room: tl.int64,
    values: tl.int64,
    signs: tl.int64,
    part: tl.int32,
    partials: tl.int64,
    maxima: tl.int64,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGNED: tl.constexpr,
    LANES: tl.constexpr,
):
    program, nth, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    cell = tl.where(cells != 0, tl.load(at(cells, tl.int64) + program, cells != 0, 0).to(tl.int32), program)
    place, desc, head = cell // layers, desc_at(table, cell % layers), at(row_map, tl.int64)
    is_mapped, is_cache = place < tl.load(head + 4), table != 0
    entry = tl.load(head + (_HEAD + place) * 4 + row_kind, is_mapped, -1)
    own_row = tl.where(tl.load(head + row_kind) == rows, entry, -1)
    row = tl.where(is_cache, indexed_row(desc, index, entries, entry, is_cache), own_row)
    address = tl.where(is_cache, tl.load(desc, is_cache, 0), address)
    column = tl.where(is_cache, tl.load(desc + _COLUMN, is_cache, 0), column)
    held_at = tl.where(is_cache, tl.load(desc + _HELD_AT, is_cache, 0), held_at)

    is_taken = (row >= 0) & (row < rows)
    record = records + (place.to(tl.int64) * columns + column) * _RECORD_BYTES
    partial = partials + (program.to(tl.int64) * parts + nth) * (4 * _WORDS_OF_PARTIAL)
    tl.store(at(partial, tl.int64) + 1, tl.where(is_taken, record, 0), parts > 1)

    if is_taken:
        held, slot = tl.load(head + _HELD), tl.load(head + (_HEAD + place) * 4 + _HELD)
        is_kept = (slot >= 0) & ((held_at + width.to(tl.int64) * (WORD.primitive_bitwidth // 8)) * held <= room)
        base, end = (
            row_start(address, row, block_size, block_stride, row_stride, WORD),
            tl.minimum((nth + 1) * part, width),
        )
        own = base, nth * part, end, (inner, reciprocal, outer_stride, inner_stride), first, values, signs
        kept, own_maxima = (
            at(vectors + held_at * held, WORD) + slot * width,
            at(maxima, tl.float32) + (row * parts + nth) * LANES,
        )
        extras = kept, tl.where(is_kept, end, 0), own_maxima, tl.where(maxima != 0, LANES, 0)
        total, peak, norm, sums = _read(own, extras, KIND, VECTOR, ALIGNED, LANES, False)

        count, excused = tl.full([], 0, tl.int32), tl.where(masked != 0, float("-inf"), 0.0)
        wanted = _scale_for(peak)
        scale = tl.where(norm < float("inf"), 1.0, 0.0)  # no scale will do for a NaN or an infinity
        while scale != wanted:
            scale = wanted
            count, peak, norm, sums = _read(own, (scale, excused), KIND, VECTOR, ALIGNED, LANES, True)
            peak /= scale
            wanted = _scale_for(peak)
        if parts == 1:
            _store_record(record, total, count, peak, norm, sums)
        else:
            tl.store(at(partial, tl.uint64), total)
            tl.store(at(partial, tl.int32) + 4, count)
            tl.store(at(partial, tl.float32) + 5, peak)
            tl.store(at(partial, tl.float32) + 6, norm)
            tl.store(at(partial, tl.float32) + 8 + tl.arange(0, _SUMS), sums)


@kernel
def join_parts(partials: tl.int64, parts: tl.int32):
    """In a fixed order, so that equal rows get equal sketches."""
    own = partials + tl.program_id(0).to(tl.int64) * parts * (4 * _WORDS_OF_PARTIAL)
    record = tl.load(at(own, tl.int64) + 1)
    if record != 0:
        nth = tl.arange(0, _MOST_PARTS)
        floats, there = at(own, tl.float32) + nth * _WORDS_OF_PARTIAL, nth < parts
        total = tl.sum(tl.load(at(own, tl.uint64) + nth * (_WORDS_OF_PARTIAL // 2), there, 0), 0)
        count = tl.sum(tl.load(at(own, tl.int32) + nth * _WORDS_OF_PARTIAL + 4, there, 0), 0)
        peaks = tl.load(floats + 5, there, 0.0)
        peak = tl.max(peaks, 0)
        shares = peaks / tl.where(peak == 0, 1.0, peak)
        norms = tl.load(floats + 6, there, 0.0) * shares
        sums = tl.load(floats[:, None] + 8 + tl.arange(0, _SUMS)[None, :], there[:, None], 0.0) * shares[:, None]
        _store_record(record, total, count, peak, tl.sqrt(tl.sum(norms * norms, 0)), tl.sum(sums, 0))
