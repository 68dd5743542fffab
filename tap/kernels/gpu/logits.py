"""Each row's best logits, and its sampled token's scores, in Triton.

A lane's elements in one part of a row are a group. The best `k` logits lie in the `k` groups with the best maxima, so
a row is read once, and then a few groups again.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from tapreport.tap.format import scores
from tapreport.tap.kernels import plain
from tapreport.tap.kernels.descs import LOGITS, OutputBuffers, TensorDesc, geometry_of_matrix, values_of

from .fingerprints import fingerprint_tensor
from .rows import LANES, PART, at, constants, decode, kernel, layout_of, whole_vectors

assert PART == LANES * LANES  # a group has one element for each lane
MOST_GROUPS = 4096  # so a vocabulary of 524,288. Torch takes a larger one
SCORE_PART = 8192
_PARTIAL_WORDS = 5  # of a part's scores: its best logit, and its four sums
# How many of a float32's first bits can differ, in a value that came from this type.
KEY_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}

_LANES, _PART, _MOST_GROUPS = map(tl.constexpr, (LANES, PART, MOST_GROUPS))
_SCORE_PART, _WORDS_OF_PARTIAL = tl.constexpr(SCORE_PART), tl.constexpr(_PARTIAL_WORDS)
_SCORE_WORDS, _TIE, _LOG2_E = map(tl.constexpr, (scores.SCORE_WORDS, scores.TIE, 1.4426950408889634))


def top_logits(logits: Tensor, ids: Tensor, values: Tensor) -> None:
    if (maxima := _room_for_maxima(logits)) is None:
        plain.top_logits(logits, ids, values)
        return
    layout, aligned = layout_of(TensorDesc(*geometry_of_matrix(logits)), logits.dtype)
    where = logits.data_ptr(), layout.block_stride, layout.width, maxima.data_ptr()
    find_maxima[maxima.shape[:2]](*where, **constants(logits.dtype), ALIGNED=aligned, num_warps=LANES // 32)
    _select(logits, maxima, ids, values)


def fingerprint_logits(
    logits: Tensor, desc: TensorDesc, outputs: OutputBuffers, rows: int, ids: Tensor, values: Tensor
) -> None:
    if (maxima := _room_for_maxima(logits)) is not None:
        fingerprint_tensor(logits, desc, outputs, LOGITS, rows, maxima.data_ptr())
        _select(logits, maxima, ids, values)
    else:
        fingerprint_tensor(logits, desc, outputs, LOGITS, rows)
        top_logits(logits, ids, values)


def score_tokens(logits: Tensor, token_ids: Tensor, plan: Tensor, out: Tensor) -> None:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    layout, aligned = layout_of(TensorDesc(*geometry_of_matrix(logits)), logits.dtype)
    parts = -(-layout.width // SCORE_PART)
    partials = torch.empty(len(logits), parts, _PARTIAL_WORDS, dtype=torch.float32, device=logits.device)
    where = logits.data_ptr(), layout.block_stride, layout.width
    others = (each.data_ptr() for each in (token_ids, plan, out, partials, values_of(logits.dtype, logits.device)))
    score_parts[(len(logits), parts)](*where, *others, **constants(logits.dtype), ALIGNED=aligned, num_warps=4)
    join_scores[(len(logits),)](partials.data_ptr(), parts, plan.data_ptr(), out.data_ptr(), num_warps=1)


def _room_for_maxima(logits: Tensor) -> Tensor | None:
    parts = -(-logits.shape[1] // PART)
    if parts * LANES > MOST_GROUPS or logits.dtype not in KEY_BITS or logits.stride(1) != 1:
        return None
    return torch.empty(len(logits), parts, LANES, dtype=torch.float32, device=logits.device)


def _select(logits: Tensor, maxima: Tensor, ids: Tensor, values: Tensor) -> None:
    count = ids.shape[1]
    select_best[(len(logits),)](
        *(logits.data_ptr(), logits.stride(0), logits.shape[1]),
        *(maxima.data_ptr(), maxima.shape[1] * LANES, ids.data_ptr(), values.data_ptr(), count),
        KEY_BITS[logits.dtype],
        **constants(logits.dtype),
        MOST=8 if count <= 8 else 64,
        num_warps=8,
    )


@triton.jit
def _load_numbers(base, starts, width, values, KIND: tl.constexpr, VECTOR: tl.constexpr, ALIGNED: tl.constexpr):
    """-inf outside the vocabulary."""
    if ALIGNED:
        inside = (starts < width)[:, None]
        words = tl.load(whole_vectors(base + starts, VECTOR), inside, 0)
    else:
        ids = starts[:, None] + tl.arange(0, VECTOR)[None, :]
        words, inside = tl.load(base + ids, ids < width, 0), ids < width
    return tl.where(inside, decode(words, values, KIND), float("-inf"))


@triton.jit
def _load_each(base, ids, width, values, KIND: tl.constexpr):
    return decode(tl.load(base + ids, ids < width, 0), values, KIND)


@kernel
def find_maxima(
    address: tl.int64,
    row_stride: tl.int64,
    width: tl.int32,
    maxima: tl.int64,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """Fills float32 [rows, parts, lanes]. A group with a NaN gets NaN."""
    row, nth, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, _LANES)
    base, bests = at(address, WORD) + row * row_stride, tl.full([_LANES, VECTOR], float("-inf"), tl.float32)
    start = nth * _PART
    end = tl.minimum(start + _PART, width)
    while start < end:
        for turn in tl.static_range(4):  # four loads in flight
            starts = start + (turn * _LANES + lanes) * VECTOR
            numbers = _load_numbers(base, starts, width, 0, KIND, VECTOR, ALIGNED)
            bests = tl.maximum(bests, numbers, tl.PropagateNan.ALL)
        start += 4 * _LANES * VECTOR
    best = tl.where(tl.sum((bests != bests).to(tl.int32), 1) > 0, float("nan"), tl.max(bests, 1))
    tl.store(at(maxima, tl.float32) + (row * tl.num_programs(1) + nth) * _LANES + lanes, best)


@triton.jit
def _keys(numbers, there, key_bits):
    """Unsigned integers in the numbers' order, with NaN at the top as in torch, and 0 for what is not `there`."""
    bits = numbers.to(tl.int32, bitcast=True)
    ordered = tl.where(numbers != numbers, -1, bits ^ ((bits >> 31) | -0x80000000))
    return tl.where(there, ordered.to(tl.uint32, bitcast=True) >> (32 - key_bits).to(tl.uint32), 0)


@triton.jit
def _keep_best(keys, items, scratch, key_bits, MOST: tl.constexpr):
    """The `MOST` of [any, lanes] items with the highest keys, in no order. A binary search finds the lowest key."""
    lowest, bit = tl.full([], 0, tl.uint32), tl.full([], 1, tl.uint32) << (key_bits - 1).to(tl.uint32)
    while bit != 0:
        count = tl.sum(tl.sum((keys >= (lowest | bit)).to(tl.int32), 0), 0)
        lowest = tl.where(count >= MOST, lowest | bit, lowest)
        bit >>= 1
    marks = tl.where(keys > lowest, 1, tl.where(keys == lowest, 1 << 16, 0))  # two counts in one scan
    by_lane = tl.sum(marks, 0)
    before = (tl.cumsum(by_lane, 0) - by_lane)[None, :] + tl.cumsum(marks, 0) - marks
    above = tl.sum(by_lane, 0) & 0xFFFF
    places = tl.where(keys > lowest, before & 0xFFFF, tl.where(keys == lowest, above + (before >> 16), MOST))
    places = tl.ravel(places)  # or the store would transpose it all, in 64 KB of shared memory
    tl.debug_barrier()  # every lane has read what `scratch` held
    tl.store(scratch + places, tl.ravel(items), places < MOST)
    tl.debug_barrier()
    return tl.load(scratch + tl.arange(0, MOST), volatile=True)


@triton.jit
def _first_token(groups, VECTOR: tl.constexpr):
    groups = groups.to(tl.uint32)
    return (groups // _LANES * _PART + groups % _LANES * VECTOR).to(tl.int32)


@kernel
def select_best(
    address: tl.int64,
    row_stride: tl.int64,
    width: tl.int32,
    maxima: tl.int64,
    groups: tl.int32,
    ids: tl.int64,
    values: tl.int64,
    count: tl.int32,
    key_bits: tl.int32,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
    VECTOR: tl.constexpr,
    MOST: tl.constexpr,
):
    """It overwrites the row's maxima, which are its scratch memory."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _LANES)
    base, scratch = at(address, WORD) + row * row_stride, at(maxima, tl.int32) + row * groups
    every = tl.arange(0, _MOST_GROUPS // _LANES)[:, None] * _LANES + lanes[None, :]
    there = _first_token(every, VECTOR) < width
    bests = tl.load(scratch + every, there, 0).to(tl.float32, bitcast=True)
    chosen = _keep_best(_keys(bests, there, key_bits), every, scratch, key_bits, MOST)

    tokens = _first_token(chosen, VECTOR)[:, None] + (lanes // VECTOR * (_LANES * VECTOR) + lanes % VECTOR)[None, :]
    keys = _keys(_load_each(base, tokens, width, 0, KIND), tokens < width, key_bits)
    tokens = _keep_best(keys, tokens, scratch, key_bits, MOST)

    numbers = _load_each(base, tokens, width, 0, KIND)
    keys = _keys(numbers, tokens < width, key_bits)
    is_tied = (keys[None, :] == keys[:, None]) & (tokens[None, :] < tokens[:, None])
    ranks = tl.sum(((keys[None, :] > keys[:, None]) | is_tied).to(tl.int32), 1)
    tl.store(at(ids, tl.int64) + row * count + ranks, tokens, ranks < count)
    tl.store(at(values, tl.float32) + row * count + ranks, numbers, ranks < count)


@triton.jit
def _finite_or_zero(best):
    """A part that is all masked has no best logit to measure from, and sums of 0."""
    return tl.where(best == float("-inf"), 0.0, best)


@kernel
def score_parts(
    address: tl.int64,
    row_stride: tl.int64,
    width: tl.int32,
    token_ids: tl.int64,
    plan: tl.int64,
    out: tl.int64,
    partials: tl.int64,
    values: tl.int64,
    WORD: tl.constexpr,
    KIND: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    row, nth = tl.program_id(0).to(tl.int64), tl.program_id(1)
    base, own = at(address, WORD) + row * row_stride, at(plan, tl.float32) + 2 * row
    token, heat = tl.load(at(token_ids, tl.int64) + tl.load(own).to(tl.int64)), tl.load(own + 1)
    is_token = (token >= 0) & (token < width)
    logit = tl.where(is_token, _load_each(base, tl.where(is_token, token, 0), width, values, KIND), float("nan"))
    score = at(out, tl.float32) + row * _SCORE_WORDS
    tl.store(score, token.to(tl.float32), nth == 0)
    tl.store(score + 1, logit, nth == 0)

    starts = nth * _SCORE_PART + tl.arange(0, _SCORE_PART // VECTOR) * VECTOR
    numbers = _load_numbers(base, starts, width, values, KIND, VECTOR, ALIGNED)
    best = tl.max(tl.max(numbers, 1), 0)
    below = numbers - _finite_or_zero(best)
    weights, is_above = tl.exp2(below * (_LOG2_E / heat)), numbers > logit + _TIE
    partial = at(partials, tl.float32) + (row * tl.num_programs(1) + nth) * _WORDS_OF_PARTIAL
    tl.store(partial, best)
    tl.store(partial + 1, tl.sum(tl.sum(tl.exp2(below * _LOG2_E), 1), 0))
    tl.store(partial + 2, tl.sum(tl.sum(weights, 1), 0))
    tl.store(partial + 3, tl.sum(tl.sum(tl.where(is_above, weights, 0.0), 1), 0))
    tl.store(partial + 4, tl.sum(tl.sum(tl.where(is_above, 1.0, 0.0), 1), 0))


@kernel
def join_scores(partials: tl.int64, parts: tl.int32, plan: tl.int64, out: tl.int64):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    own, heat = at(partials, tl.float32) + row * parts * _WORDS_OF_PARTIAL, tl.load(at(plan, tl.float32) + 2 * row + 1)
    best, raw, total = tl.full([], float("-inf"), tl.float32), tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
    above, count, start = total, total, tl.full([], 0, tl.int32)
    while start < parts:
        partial, there = own + (start + lanes) * _WORDS_OF_PARTIAL, start + lanes < parts
        bests = tl.load(partial, there, float("-inf"))
        earlier, best = best, tl.maximum(best, tl.max(bests, 0))
        fall, below = earlier - _finite_or_zero(best), bests - _finite_or_zero(best)
        kept, shares = tl.exp(fall / heat), tl.exp(below / heat)
        raw = raw * tl.exp(fall) + tl.sum(tl.load(partial + 1, there, 0.0) * tl.exp(below), 0)
        total = total * kept + tl.sum(tl.load(partial + 2, there, 0.0) * shares, 0)
        above = above * kept + tl.sum(tl.load(partial + 3, there, 0.0) * shares, 0)
        count += tl.sum(tl.load(partial + 4, there, 0.0), 0)
        start += 32
    score, undefined = at(out, tl.float32) + row * _SCORE_WORDS, tl.where(best == float("-inf"), float("nan"), 0.0)
    tl.store(score + 2, best)
    tl.store(score + 3, raw + undefined)
    tl.store(score + 4, total + undefined)
    tl.store(score + 5, above)
    tl.store(score + 6, count)
