"""The device's side of one step: tensors in, fingerprints and held vectors in fixed buffers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .channel import Channel, Parcel, aligned
from .frame import TOP_LOGITS
from .kernels import kernels_for
from .kernels.sources import (
    LOGITS,
    ORDER_HEAD,
    TOKENS,
    Source,
    Table,
    Targets,
    geometry_of_pages,
    geometry_of_rows,
    staged,
)
from .prints import RAW, RAW_WORDS
from .record import Checkpoint, Ints
from .rows import Plan
from .settings import Settings

_MB = 1 << 20
_BYTES_PER_TOKEN = 512  # its id, position, slots, counters and best logits, with room to spare
_MOST_AUDIT_ROOM = 128 * _MB
CLOSING_BUDGETS = 8  # the last look at a request's rows may read this many steps' audit budgets
MOST_TABLE_ENTRIES = 1 << 18  # of the device's block tables, in one step


@dataclass(frozen=True)
class Limits:
    """The engine's largest step."""

    requests: int
    tokens: int
    decode_tokens: int = 1  # for one request, drafts included


class _Row(NamedTuple):
    """A checkpoint's row, as it was first seen."""

    width: int
    dtype: torch.dtype
    fields: tuple[int, ...]  # of a `Source`, from `first` to `held_at`


class Capture:
    """Every method only queues work on the device. None reads a result."""

    def __init__(self, settings: Settings, checkpoints: list[Checkpoint], limits: Limits, device: torch.device) -> None:
        self._checkpoints, self._device = checkpoints, device
        self._columns = {checkpoint.name: column for column, checkpoint in enumerate(checkpoints)}
        per_request = limits.tokens if settings.rows is None else max(settings.rows, limits.decode_tokens)
        self._most_rows = max(1, min(limits.tokens, limits.requests * per_request))
        # A hash takes 4 bytes, and a layer's row seldom less than 256.
        self.audit_room = min(max(settings.audit_bytes(device.type) * CLOSING_BUDGETS // 64, _MB), _MOST_AUDIT_ROOM)
        per_checkpoint = self._most_rows * RAW.itemsize + 4 * (
            limits.tokens + 2 * limits.requests * limits.decode_tokens
        )
        step_bytes = per_checkpoint * len(checkpoints) + limits.tokens * _BYTES_PER_TOKEN + _MB
        step_bytes += self.audit_room + 4 * MOST_TABLE_ENTRIES
        self._numbers = Channel(device, step_bytes, max(64 * _MB, 2 * step_bytes))
        vector_bytes = 64 * _MB if settings.level == "light" else 256 * _MB
        self._vectors = Channel(device, vector_bytes, 2 * vector_bytes)
        self._order = torch.zeros(ORDER_HEAD + self._most_rows, 4, dtype=torch.int64, device=device)
        self._targets = Targets(self._order, self._numbers.buffer, len(checkpoints), self._vectors.buffer)
        self._kernels = kernels_for(device.type)
        self._rows: dict[str, _Row] = {}
        self._plan: Plan | None = None  # the one that the device has
        self._held_bytes = 0
        self._step_rows = self._step_held = self._step_tokens = self._top_pieces = 0

    def begin(self, plan: Plan) -> None:
        if len(plan.rows) > self._most_rows:
            raise MemoryError("the step has more rows than the engine's limits allow")
        if plan is not self._plan:
            order = staged(torch.from_numpy(plan.order), self._device)
            self._order[: len(plan.order)].copy_(order, non_blocking=True)
            self._plan, self._step_tokens = plan, int(plan.order[0, TOKENS])
        self._step_rows, self._step_held = len(plan.rows), len(plan.held)
        self._top_pieces = 0
        self._numbers.clear()
        # Zeroed, so that a checkpoint that does not fire reads as not taken.
        self._numbers.claim("prints", (len(plan.rows), len(self._checkpoints), RAW_WORDS), torch.int64).zero_()

    def begin_aside(self) -> None:
        """Starts a parcel that belongs to no step."""
        self._numbers.clear()
        self._step_held = 0

    def note(self, name: str, tensor: Tensor) -> Tensor:
        """Keeps a small tensor whole, under a name that the writer reads, and returns the copy."""
        return self._numbers.claim(name, tensor.shape, tensor.dtype).copy_(tensor)

    def note_index(self, name: str, index: Tensor) -> Tensor:
        """The same, as the kernels want an index."""
        return self._numbers.claim(name, index.shape, torch.int64).copy_(index)

    def note_picked(self, name: str, tensor: Tensor, index: Tensor) -> None:
        torch.index_select(tensor, 0, index, out=self._numbers.claim(name, index.shape, tensor.dtype))

    def take(self, name: str, tensor: Tensor, way: int = TOKENS) -> None:
        """Fingerprints the chosen rows of [tokens, ...] or [1, tokens, ...].

        The launch depends on the tensor's shape and not on the step, so a graph may capture it. With
        another number of rows than the step has tokens, the checkpoint stays untaken.
        """
        if not (elements := tensor.numel()):
            return
        axis = int(self._is_batch_first(name, tensor))
        if (geometry := geometry_of_rows(tensor, axis)) is None:
            self.take(name, tensor.contiguous(), way)
            return
        rows = geometry[1]
        source = Source._make((*geometry, *self._row(name, elements // rows, tensor.dtype).fields, 0))
        programs = min(rows, self._most_rows) if way == TOKENS else self._step_rows
        if programs:
            self._kernels.print_tensor(tensor, source, self._targets, way, programs)

    def take_logits(self, name: str, logits: Tensor) -> None:
        """Fingerprints [rows with logits, vocabulary]."""
        self.take(name, logits, LOGITS)

    def note_top_logits(self, processed: Tensor) -> None:
        rows, vocabulary = processed.shape
        shape = rows, min(TOP_LOGITS, vocabulary)
        ids = self._numbers.claim(f"top_ids{self._top_pieces}", shape, torch.int64)
        values = self._numbers.claim(f"top_values{self._top_pieces}", shape, torch.float32)
        if processed.dtype == torch.float32:
            torch.topk(processed, shape[1], out=(values, ids))
        else:
            for kept, top in zip((values, ids), processed.topk(shape[1]), strict=True):
                kept.copy_(top)
        self._top_pieces += 1

    def table(self, views: dict[str, Tensor], places: dict[str, int]) -> Table:
        """Describes checkpoints of one dtype that lie in a cache, as [blocks, page, outer, inner] each."""
        sources = [
            Source._make(
                (
                    *geometry_of_pages(view),
                    *self._row(name, view.shape[2] * view.shape[3], view.dtype).fields,
                    places[name],
                )
            )
            for name, view in views.items()
        ]
        return Table(list(views.values()), sources)

    def take_table(self, table: Table, index: Tensor, way: int) -> None:
        """Fingerprints the chosen rows. `index`, int64 and contiguous, says where each token or state lies."""
        if self._step_rows:
            self._kernels.print_table(table, index, self._targets, way, self._step_rows)

    def note_hashes(self, name: str, reads: list[tuple[Table, Tensor]]) -> None:
        """Keeps int32 [rows, sources]: the hashes of the rows that each table's index names."""
        columns = sum(len(table.sources) for table, _ in reads)
        if (entry := self._numbers.reserve(name, (reads[0][1].numel(), columns), torch.int32)) is None:
            raise MemoryError(f"no room for {name}")
        self._numbers.round_up()
        for table, index in reads:
            self._kernels.hash_table(table, index, self._numbers.buffer, entry.start, columns)

    def upload(self, index: Ints) -> Tensor:
        return staged(torch.from_numpy(index), self._device).to(self._device, non_blocking=True)

    def warm_up(self, tables: list[Table], dtypes: set[torch.dtype]) -> None:
        """Compiles the kernels now, with launches that take nothing, so that no step waits for a compiler."""
        self._plan = None
        self._order.zero_()
        nowhere = torch.full((1,), -1, device=self._device)
        for table in tables:
            self._kernels.print_table(table, nowhere, self._targets, TOKENS, 1)
            self._kernels.hash_table(table, nowhere, self._numbers.buffer, 0, max(s.place for s in table.sources) + 1)
        for dtype in dtypes:
            tensor = torch.empty(1, 1, dtype=dtype, device=self._device)
            self._kernels.print_tensor(
                tensor, Source(tensor.data_ptr(), 1, 1, 1, 0, 1, 0, 1, 1), self._targets, TOKENS, 1
            )

    def send(self) -> tuple[Parcel | None, Parcel | None]:
        numbers = self._numbers.send()
        if numbers is None or not self._step_held:
            return numbers, None
        self._vectors.clear()
        for name, (width, dtype, (*_, held_at)) in self._rows.items():
            self._vectors.reserve(name, (self._step_held, width), dtype, held_at * self._step_held)
        return numbers, self._vectors.send()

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
            fields = checkpoint.shard * width, int(checkpoint.masked), column, self._held_bytes
            self._rows[name] = row = _Row(width, dtype, fields)
            self._held_bytes += aligned(width * dtype.itemsize)
        return row
