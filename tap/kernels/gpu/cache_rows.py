"""The ledger's reads in Triton: a short hash or one sum for each cache row. Narrow rows share a program."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from tapreport.tap.kernels.descs import DescTable, TensorDesc, values_of

from .rows import (
    LANES,
    PART,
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
)

_ELEMENTS_PER_LANE = 32  # enough to pay for finding the row
_LANES, _HASH_COLUMN = tl.constexpr(LANES), tl.constexpr(TensorDesc._fields.index("hash_column"))


def hash_cache(
    table: DescTable, index: Tensor, out: Tensor, start: int, columns: int, cells: Tensor | None = None
) -> None:
    _launch(table, index, cells, out.data_ptr() + start, columns, is_sum=False)


def sum_cache(table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
    _launch(table, index, None, out.data_ptr() + start, columns, is_sum=True)


def _launch(table: DescTable, index: Tensor, cells: Tensor | None, out: int, columns: int, is_sum: bool) -> None:
    """The parts of a wide row add to `out`, so only `cells`, for which it starts as zeros, are split."""
    layout, aligned = layout_of(table.descs[0], table.dtype, table.address_bits)
    layers, entries, width = len(table.descs), index.shape[-1], layout.width
    count, part = (entries * layers, width) if cells is None else (len(cells), PART)
    row_lanes = min(max(triton.next_power_of_2(width) // _ELEMENTS_PER_LANE, 2), LANES)
    reduce_rows[(-(-count * row_lanes // LANES), -(-width // part))](
        *(*layout, table.address, layers, index.data_ptr(), entries, 0 if cells is None else cells.data_ptr(), count),
        *(part, out, columns, values_of(table.dtype, index.device).data_ptr()),
        **constants(table.dtype) | ({} if is_sum else {"KIND": None}),  # a hash is of the bits
        ALIGNED=aligned,
        ROW_LANES=row_lanes,
        IS_SUM=is_sum,
        num_warps=LANES // 32,
    )


@kernel
def reduce_rows(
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
    table: tl.int64,
    layers: tl.int32,
    index: tl.int64,
    entries: tl.int64,
    cells: tl.int64,
    count: tl.int32,
    part: tl.int32,
    out: tl.int64,
    columns: tl.int64,
    values: tl.int64,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROW_LANES: tl.constexpr,
    IS_SUM: tl.constexpr,
):
    ROWS: tl.constexpr = _LANES // ROW_LANES
    lanes = tl.arange(0, _LANES)
    number = tl.program_id(0) * ROWS + lanes // ROW_LANES
    is_cell = number < count
    is_listed = number < tl.where(cells != 0, count, 0)
    cell = tl.where(is_listed, tl.load(at(cells, tl.int64) + number, is_listed, 0).to(tl.int32), number)
    entry = (cell.to(tl.uint32) // layers.to(tl.uint32)).to(tl.int32)
    desc = desc_at(table, cell - entry * layers)
    row = indexed_row(desc, index, entries, entry, is_cell)
    base = row_start(tl.load(desc), row, block_size, block_stride, row_stride, WORD)

    start = tl.program_id(1) * part
    end = tl.minimum(start + part, width)
    ends = tl.where((row >= 0) & (row < rows), end, 0)
    totals = tl.zeros([_LANES], tl.float32 if IS_SUM else tl.uint32)
    firsts = first_salts(first + start + lanes % ROW_LANES * VECTOR)
    while start < end:
        starts = start + lanes % ROW_LANES * VECTOR
        words, inside = load(base, starts, ends, (inner, reciprocal, outer_stride, inner_stride), VECTOR, ALIGNED)
        salts, firsts = salts_of(firsts, VECTOR), advance_salts(firsts, ROW_LANES * VECTOR)
        if IS_SUM:
            numbers = decode(words, values, KIND)
            totals += sum_inside(tl.where((finalize(salts).to(tl.int32) & 1) == 0, numbers, -numbers), inside)
        else:
            totals += sum_inside(finalize(words.to(tl.uint64) + salts).to(tl.uint32), inside)
        start += ROW_LANES * VECTOR

    by_row = tl.sum(tl.reshape(totals, [ROWS, ROW_LANES]), 1)
    totals = tl.reshape(tl.broadcast_to(by_row[:, None], [ROWS, ROW_LANES]), [_LANES])
    results = at(out, totals.dtype) + entry * columns + tl.load(desc + _HASH_COLUMN)
    writes = is_cell & (lanes % ROW_LANES == 0) & (entry < entries)
    if tl.num_programs(1) == 1:
        tl.store(results, totals, writes)
    elif not IS_SUM:
        tl.atomic_add(results, totals, writes, sem="relaxed")
