"""The device's side of one step: tensors in, fingerprints and dump candidates out, in fixed buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tapreport.tap.format.fingerprints import PACKED, PACKED_WORDS
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.scores import SCORE_WORDS
from tapreport.tap.format.types import Ints
from tapreport.tap.kernels import Kernels
from tapreport.tap.kernels.descs import (
    LOGITS,
    ROW_MAP_HEAD,
    TOKENS,
    DescTable,
    OutputBuffers,
    TensorDesc,
    examples,
    geometry_of_cache,
    geometry_of_matrix,
    geometry_of_rows,
    staged,
)
from tapreport.tap.messages.ring import HELD_BYTES, RingSlice, TensorSlot
from tapreport.tap.settings import Settings

from .ring import D2HRing, aligned
from .row_selector import RowPlan

# How many of the best logits are kept. A sampled token is judged by its logit, so a tie among these is no miss.
TOP_LOGITS = 8
RAW_TOP_LOGITS = 64  # the writer applies masks and penalties to these, and the usual top-k lies within them
_MB = 1 << 20
_BYTES_PER_TOKEN = 512  # its id, position, slots, counters and best logits, with room to spare
_MOST_AUDIT_ROOM = 128 * _MB
FINAL_AUDIT_BUDGETS = 8  # the final audit of a request's rows may read this many steps' audit budgets
_SPARE_BYTES = 8 * _MB  # of the ring, for the tokens of steps that no longer fit
MOST_TABLE_ENTRIES = 1 << 18  # of the device's block tables, in one step


@dataclass(frozen=True)
class Limits:
    """The engine's largest step."""

    max_num_reqs: int
    max_num_tokens: int
    decode_query_len: int = 1  # for one request, drafts included


class Gather(NamedTuple):
    """`source[indices]`, which is then read straight into the recorder's buffer."""

    source: Tensor
    indices: Tensor


class CacheLayer(NamedTuple):
    """One layer's part of a cache."""

    checkpoint: str | None  # None: it is hashed, and never fingerprinted
    view: Tensor  # [blocks, block_size, outer, inner]
    hash_column: int
    index_row: int = 0


class _Row(NamedTuple):
    """A checkpoint's row, as it was first seen."""

    width: int
    dtype: torch.dtype
    fields: tuple[int, ...]  # of a `TensorDesc`, from `first` to `held_at`


class StepBuffer:
    """Every method only queues work on the device. None reads a result."""

    def __init__(
        self,
        settings: Settings,
        checkpoints: list[Checkpoint],
        limits: Limits,
        device: torch.device,
        kernels: Kernels,
        shared: bool = False,
    ) -> None:
        self._checkpoints, self._device = checkpoints, device
        self._columns = {checkpoint.name: column for column, checkpoint in enumerate(checkpoints)}
        per_request = limits.max_num_tokens if settings.rows is None else max(settings.rows, limits.decode_query_len)
        self._most_rows = max(1, min(limits.max_num_tokens, limits.max_num_reqs * per_request))
        # A hash takes 4 bytes, and a layer's row seldom less than 256.
        self.audit_room = min(max(settings.audit_bytes(device.type) * FINAL_AUDIT_BUDGETS // 64, _MB), _MOST_AUDIT_ROOM)
        per_checkpoint = self._most_rows * PACKED.itemsize + 4 * (
            2 * limits.max_num_tokens + 2 * limits.max_num_reqs * limits.decode_query_len
        )
        step_bytes = per_checkpoint * len(checkpoints) + limits.max_num_tokens * _BYTES_PER_TOKEN + _MB
        step_bytes += 12 * RAW_TOP_LOGITS * limits.max_num_reqs * limits.decode_query_len
        step_bytes += self.audit_room + 4 * MOST_TABLE_ENTRIES
        self.numbers = D2HRing(device, step_bytes, max(64 * _MB, 2 * step_bytes) + HELD_BYTES + _SPARE_BYTES, shared)
        vector_bytes = 64 * _MB if settings.level == "light" else 256 * _MB
        self.vectors = D2HRing(device, vector_bytes, 2 * vector_bytes, shared)
        self._row_map = torch.zeros(ROW_MAP_HEAD + self._most_rows, 4, dtype=torch.int64, device=device)
        self._outputs = OutputBuffers(self._row_map, self.numbers.buffer, len(checkpoints), self.vectors.buffer)
        self._kernels = kernels
        self._rows: dict[str, _Row] = {}
        self._plan: RowPlan | None = None  # the one that the device has
        self._held_bytes, self._was_full = 0, False
        self._step_rows = self._step_candidates = self._step_tokens = 0

    def begin(self, plan: RowPlan) -> TensorSlot:
        """Returns where the step's fingerprints will be."""
        selection = plan.selection
        if len(selection.rows) > self._most_rows:
            raise MemoryError("the step has more rows than the engine's limits allow")
        if plan is not self._plan:
            row_map = staged(torch.from_numpy(plan.row_map), self._device)
            self._row_map[: len(plan.row_map)].copy_(row_map, non_blocking=True)
            self._plan, self._step_tokens = plan, int(plan.row_map[0, TOKENS])
        self._step_rows, self._step_candidates = len(selection.rows), len(selection.dump_candidates)
        self.numbers.clear()
        slot, fingerprints = self.numbers.claim(
            (len(selection.rows), len(self._checkpoints), PACKED_WORDS), torch.int64
        )
        self._clear(fingerprints)
        return slot

    @property
    def row_map(self) -> Ints:
        """The host's copy, for the open step."""
        assert self._plan is not None
        return self._plan.row_map

    def _clear(self, fingerprints: Tensor) -> None:
        """So that a checkpoint that does not fire reads as not taken."""
        fingerprints.zero_()

    def begin_between_steps(self) -> None:
        """Starts a message that belongs to no step."""
        self.numbers.clear()

    def stage_tensor(self, tensor: Tensor | Gather) -> TensorSlot:
        """Copies a small tensor whole, for the writer to read."""
        if isinstance(tensor, Gather):
            slot, copy = self.numbers.claim(tensor.indices.shape, tensor.source.dtype)
            torch.index_select(tensor.source, 0, tensor.indices, out=copy)
        else:
            slot, copy = self.numbers.claim(tensor.shape, tensor.dtype)
            copy.copy_(tensor)
        return slot

    def stage_index(self, index: Tensor) -> tuple[TensorSlot, Tensor]:
        """The same, and also returns the copy, which is int64 and contiguous as the kernels need."""
        slot, copy = self.numbers.claim(index.shape, torch.int64)
        return slot, copy.copy_(index)

    def fingerprint(self, name: str, tensor: Tensor, row_kind: int = TOKENS) -> None:
        """Fingerprints the chosen rows of [tokens, ...] or [1, tokens, ...].

        The launch depends on the tensor's shape and not on the step, so a graph may capture it. With
        another number of rows than the step has tokens, the checkpoint stays untaken.
        """
        if not (elements := tensor.numel()):
            return
        axis = int(self._is_batch_first(name, tensor))
        if (geometry := geometry_of_rows(tensor, axis)) is None:
            self.fingerprint(name, tensor.contiguous(), row_kind)
            return
        rows = geometry[1]
        desc = TensorDesc(*geometry, *self._row(name, elements // rows, tensor.dtype).fields)
        programs = min(rows, self._most_rows) if row_kind == TOKENS else self._step_rows
        if programs:
            self._kernels.fingerprint_tensor(tensor, desc, self._outputs, row_kind, programs)

    def fingerprint_logits(self, name: str, logits: Tensor) -> tuple[TensorSlot, TensorSlot]:
        """Fingerprints [rows with logits, vocabulary], and stages the RAW_TOP_LOGITS best of each row."""
        row_map, (rows, vocabulary) = self.row_map, logits.shape
        if not 0 < rows == row_map[0, LOGITS] == np.count_nonzero(row_map[ROW_MAP_HEAD:, LOGITS] >= 0):
            self.fingerprint(name, logits, LOGITS)
            return self.stage_top_logits(logits, RAW_TOP_LOGITS)
        desc = TensorDesc(*geometry_of_matrix(logits), *self._row(name, vocabulary, logits.dtype).fields)
        slots, top = self._claim_top_logits(logits, RAW_TOP_LOGITS)
        self._kernels.fingerprint_logits(logits, desc, self._outputs, self._step_rows, *top)
        return slots

    def stage_top_logits(self, logits: Tensor, count: int = TOP_LOGITS) -> tuple[TensorSlot, TensorSlot]:
        """The ids and the values of each row's best logits."""
        slots, top = self._claim_top_logits(logits, count)
        if logits.numel():
            self._kernels.top_logits(logits, *top)
        return slots

    def _claim_top_logits(
        self, logits: Tensor, count: int
    ) -> tuple[tuple[TensorSlot, TensorSlot], tuple[Tensor, Tensor]]:
        shape = len(logits), min(count, logits.shape[1])
        (ids_slot, ids), (values_slot, values) = (self.numbers.claim(shape, t) for t in (torch.int64, torch.float32))
        return (ids_slot, values_slot), (ids, values)

    def score_tokens(self, logits: Tensor, token_ids: Tensor, plan: Tensor) -> TensorSlot:
        """The arguments are those of the kernel, but `token_ids` may have any type and strides."""
        slot, scores = self.numbers.claim((len(logits), SCORE_WORDS), torch.float32)
        self._kernels.score_tokens(logits, token_ids.long().contiguous(), plan, scores)
        return slot

    def describe_caches(self, layers: Sequence[CacheLayer]) -> list[DescTable]:
        """One table for each set of layers that a single launch can read."""
        alike: dict[object, tuple[list[Tensor], list[TensorDesc]]] = {}
        for name, view, hash_column, index_row in layers:
            fields = self._row(name, view.shape[2] * view.shape[3], view.dtype).fields if name else ()
            desc = TensorDesc(*geometry_of_cache(view), *fields)._replace(hash_column=hash_column, index_row=index_row)
            views, descs = alike.setdefault((view.dtype, desc.layout), ([], []))
            views.append(view)
            descs.append(desc)
        return [DescTable(*each) for each in alike.values()]

    def first_element(self, name: str, width: int) -> int:
        """Where this rank's shard starts in the checkpoint's whole row."""
        return self._checkpoints[self._columns[name]].shard * width

    def fingerprint_cache(self, table: DescTable, index: Tensor, row_kind: int, cells: Tensor | None = None) -> None:
        """Fingerprints the chosen rows. `index` says where each token or state lies, as in `Kernels`."""
        if self._step_rows:
            self._kernels.fingerprint_cache(table, index, self._outputs, row_kind, self._step_rows, cells)

    def hash_cache(self, reads: list[tuple[DescTable, Tensor]]) -> TensorSlot:
        """int32 [rows, layers]: the hashes of the rows that each table's index names."""
        return self._reduce_cache(reads, self._kernels.hash_cache, torch.int32)

    def sum_cache(self, reads: list[tuple[DescTable, Tensor]]) -> TensorSlot:
        """The same with a float32 signed sum of each row."""
        return self._reduce_cache(reads, self._kernels.sum_cache, torch.float32)

    def _reduce_cache(
        self, reads: list[tuple[DescTable, Tensor]], launch: Callable[..., None], dtype: torch.dtype
    ) -> TensorSlot:
        columns = sum(len(table.descs) for table, _ in reads)
        if (slot := self.numbers.reserve((reads[0][1].numel(), columns), dtype)) is None:
            raise MemoryError("no room for the cache's hashes")
        self.numbers.round_up()
        for table, index in reads:
            launch(table, index, self.numbers.buffer, slot.start, columns)
        return slot

    def claim_zeros(self, count: int, shape: tuple[int, int]) -> list[TensorSlot]:
        """So many int32 tensors for `hash_into`, which one launch clears."""
        slots = [self.numbers.claim(shape, torch.int32)[0] for _ in range(count)]
        self.numbers.buffer[slots[0].start : slots[-1].end].zero_()
        return slots

    def hash_into(self, slot: TensorSlot, table: DescTable, index: Tensor, cells: Tensor | None) -> None:
        self._kernels.hash_cache(table, index, self.numbers.buffer, slot.start, slot.shape[1], cells)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return staged(torch.from_numpy(array), self._device).to(self._device, non_blocking=True)

    def warm_up(self, tables: list[DescTable], dtypes: set[torch.dtype]) -> None:
        """Compiles the kernels now, with launches that take nothing, so that no step waits for a compiler."""
        self._plan = None
        self._row_map.zero_()
        for table in tables:
            nowhere = torch.full((max(desc.index_row for desc in table.descs) + 1, 1), -1, device=self._device)
            self._kernels.fingerprint_cache(table, nowhere, self._outputs, TOKENS, 1)
            for launch in (self._kernels.hash_cache, self._kernels.sum_cache):
                launch(table, nowhere, self.numbers.buffer, 0, max(s.hash_column for s in table.descs) + 1)
        for dtype in dtypes | {row.dtype for row in self._rows.values()} - {table.dtype for table in tables}:
            for tensor in examples(dtype, self._device):
                self._kernels.fingerprint_tensor(
                    tensor, TensorDesc(*geometry_of_matrix(tensor)), self._outputs, TOKENS, 1
                )
                if dtype in dtypes:
                    self._warm_up_logits(tensor)

    def _warm_up_logits(self, logits: Tensor) -> None:
        for count in (TOP_LOGITS, RAW_TOP_LOGITS):
            self.numbers.clear()
            self.stage_top_logits(logits, count)
        plan = torch.zeros(1, 2, dtype=torch.float32, device=self._device)
        self.score_tokens(logits, torch.full((1,), -1, device=self._device), plan)

    def send_numbers(self) -> RingSlice | None:
        """None if the ring is full. The ledger starts again after each gap, so one long gap is better than many."""
        room, size = len(self.numbers.host.bytes), self.numbers.used
        spare = min(room // 2, room - 2 * size - HELD_BYTES) if self._was_full else _SPARE_BYTES
        sent = self.numbers.send(spare=spare)
        self._was_full = sent is None
        return sent

    def send_vectors(self) -> tuple[RingSlice | None, dict[str, TensorSlot]]:
        """The dump candidates' vectors, for as many checkpoints as had room."""
        count = self._step_candidates
        self.vectors.clear()
        slots = {
            name: slot
            for name, (width, dtype, (*_, held_at)) in self._rows.items()
            if (slot := self.vectors.reserve((count, width), dtype, held_at * count))
        }
        return self.vectors.send(), slots

    def _is_batch_first(self, name: str, tensor: Tensor) -> bool:
        """[1, a, b] is `a` tokens or one. Warm-up shows a checkpoint many tokens first, which settles its width."""
        if tensor.dim() < 3 or tensor.shape[0] != 1:
            return False
        known = self._rows.get(name)
        return known.width != tensor.numel() if known else self._step_tokens != 1

    def _row(self, name: str, width: int, dtype: torch.dtype) -> _Row:
        row = self._rows.get(name)
        if row is None or row.width != width or row.dtype != dtype:
            checkpoint = self._checkpoints[column := self._columns[name]]
            self._rows.pop(name, None)  # the rows stay in the order of their vectors
            fields = self.first_element(name, width), int(checkpoint.masked), column, self._held_bytes
            self._rows[name] = row = _Row(width, dtype, fields)
            self._held_bytes += aligned(width * dtype.itemsize)
        return row
