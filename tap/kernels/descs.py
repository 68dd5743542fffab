"""What the kernels are told: where rows lie in memory, which of them to take, and where results go."""

import math
import operator
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A row map is int64 [2 + rows, 4]. Row 2 + i is for fingerprinted row i: its index among the step's tokens, logits
# and states, and among the dump candidates, or -1. Row 0 has how many of each there are; row 1, `rows`.
TOKENS, LOGITS, STATES, HELD = range(4)
ROW_MAP_HEAD = 2

# How a word becomes a number. Words of one or two bytes can be looked up in `values_of`.
LOOKED_UP, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64 = range(7)
_KINDS = {
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.int32: INT32,
    torch.int64: INT64,
}
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorDesc(NamedTuple):
    """A tensor seen as [blocks, block_size, outer, inner], with a row for each slot. Strides count elements."""

    address: int
    rows: int
    block_size: int
    block_stride: int
    row_stride: int
    outer: int
    outer_stride: int
    inner: int
    inner_stride: int
    first: int = 0  # the index of its first element in the unsharded row
    masked: int = 0  # whether -inf is a mask
    column: int = 0  # among the checkpoints
    held_at: int = 0  # its vectors start at this many bytes for each dump candidate
    hash_column: int = 0
    index_row: int = 0  # where an index has a row for each cache group

    @property
    def width(self) -> int:
        return self.outer * self.inner

    @property
    def layout(self) -> tuple[int, ...]:
        """What the tensors of one `DescTable` have in common."""
        return self[1 : self._fields.index("column")]


def geometry_of_cache(view: Tensor) -> tuple[int, ...]:
    """The first fields of a `TensorDesc`, for [blocks, block_size, outer, inner]."""
    (blocks, block_size, outer, inner), strides = view.shape, view.stride()
    return (
        view.data_ptr(),
        blocks * block_size,
        block_size,
        strides[0],
        strides[1],
        outer,
        strides[2],
        inner,
        strides[3],
    )


def geometry_of_rows(tensor: Tensor, axis: int = 0) -> tuple[int, ...] | None:
    """The same for a tensor whose rows run along `axis`, or None if two strides cannot walk a row."""
    shape, strides = tensor.shape[axis:], tensor.stride()[axis:]
    head = tensor.data_ptr(), shape[0], 1, strides[0], 0
    if len(shape) == 2:
        return *head, 1, 0, shape[1], strides[1]
    if len(shape) == 3:
        return *head, shape[1], strides[1], shape[2], strides[2]
    return (*head, 1, 0, math.prod(shape[1:]), 1) if tensor.is_contiguous() else None


def geometry_of_matrix(matrix: Tensor) -> tuple[int, ...]:
    """The same for [rows, width], which always has one."""
    geometry = geometry_of_rows(matrix)
    assert geometry is not None
    return geometry


def examples(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """One wide row that is aligned, and one that is not. Kernels that have taken these are compiled for any tensor."""
    row = torch.zeros(1, (1 << 15) * dtype.itemsize, dtype=torch.uint8, device=device).view(dtype)
    return [row, row[:, 1:]]


def kind_of(dtype: torch.dtype) -> int:
    if dtype.itemsize > 2 and dtype not in _KINDS:
        raise TypeError(f"{dtype} has no fingerprint")
    return _KINDS.get(dtype, LOOKED_UP)


@cache
def values_of(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The float32 value of every word of a short type. Packed types have none, and count as their bytes."""
    words = torch.arange(1 << 8 * dtype.itemsize if dtype.itemsize <= 2 else 1, device="cpu").to(WORDS[dtype.itemsize])
    return upload(as_floats(words.view(dtype)), device)


def as_floats(tensor: Tensor) -> Tensor:
    try:
        return (tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor).float()
    except (NotImplementedError, RuntimeError):
        return tensor.view(WORDS[tensor.element_size()]).float()


def copies_asynchronously(device: torch.device) -> bool:
    """Whether a copy between the device and pinned memory returns before it is done."""
    return device.type in ("cuda", "xpu")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return staged(tensor, device).to(device, non_blocking=True)


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """In pinned memory, because a copy from pageable memory waits for the device."""
    return tensor.pin_memory() if copies_asynchronously(device) else tensor


class DescTable:
    """Tensors of one dtype and layout, which one launch reads. It keeps their memory alive."""

    def __init__(self, views: list[Tensor], descs: list[TensorDesc]) -> None:
        if len({(view.dtype, desc.layout) for view, desc in zip(views, descs, strict=True)}) > 1:
            raise ValueError("the tensors of one launch must have one dtype and layout")
        self.views, self.descs, self.dtype = views, descs, views[0].dtype
        self.address_bits = reduce(operator.or_, (desc.address | desc.held_at for desc in descs))
        self.fields = upload(torch.from_numpy(np.array(descs, np.int64)), views[0].device)
        self.address = self.fields.data_ptr()


@dataclass(frozen=True)
class OutputBuffers:
    """Buffers whose addresses never change, so that a captured launch stays good for every later step."""

    row_map: Tensor
    fingerprints: Tensor  # bytes that start with [rows, columns] of `fingerprints.PACKED`
    columns: int
    vectors: Tensor  # bytes

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        return (
            self.row_map.data_ptr(),
            self.fingerprints.data_ptr(),
            self.columns,
            self.vectors.data_ptr(),
            len(self.vectors),
        )
