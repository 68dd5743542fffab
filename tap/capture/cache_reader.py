"""The engine's side of the cache ledger: it has cache rows hashed, and chooses which old rows to re-check."""

import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tapreport.tap.format.audit import SPAN_ROWS
from tapreport.tap.format.types import Ints
from tapreport.tap.kernels.descs import ROW_MAP_HEAD, TOKENS, DescTable
from tapreport.tap.messages.audit import AuditInputs, CacheLayout, HashColumn
from tapreport.tap.messages.block_tables import Blocks, BlockTables, CacheGroupSpec, CacheRows, RequestBlocks
from tapreport.tap.messages.step import Batch

from .state_reader import StateReader
from .step_buffer import FINAL_AUDIT_BUDGETS, MOST_TABLE_ENTRIES, CacheLayer, Gather, Limits, StepBuffer
from .sweep import Sweep

_NULL_ROWS = 32  # of the null block, in one step


@dataclass(frozen=True)
class CacheGroup:
    """Layers whose caches share their slots.

    In a recurrent view, `block_size` is 1, or the number of states that a block holds as overlapping windows.
    """

    views: dict[str, Tensor]  # by checkpoint: [blocks, block_size, outer, inner]
    spec: CacheGroupSpec | None  # None: its rows are fingerprinted when they are written, and the ledger skips them
    # For a cache in which a step overwrites its own rows: the slots, with -1 for each token whose row is gone.
    written: Callable[[Tensor], Tensor] | None = None
    # A connector may load into a freed block without waiting for the compute stream, and so overtake a read of it.
    unordered_loads: bool = False


class CacheReader:
    """A step is `audit_before_free`, `open_step`, block updates, `before_forward`, `after_forward`, `close_step`."""

    def __init__(self, buffer: StepBuffer, limits: Limits, budget: int, reads_all_states: bool) -> None:
        self._buffer, self._limits, self._budget, self._reads_all_states = buffer, limits, budget, reads_all_states
        self._reads: dict[int, list[DescTable]] = {}
        self._layout = CacheLayout({}, {}, limits.max_num_reqs, False)
        self._tables = BlockTables({}, limits.max_num_reqs)
        self._inputs = AuditInputs()
        self._paged: dict[int, tuple[int, int]] = {}  # by group: the most rows in a step, and in a final audit
        self._null_strips: dict[int, deque[tuple[int, Tensor]]] = {}  # each with its first slot
        self._sweeps: dict[int, Sweep] = {}
        self._states: StateReader | None = None
        self._undelivered = False
        self._needs_snapshot = True
        self._written: dict[int, Callable[[Tensor], Tensor]] = {}
        self._device_tables: Sequence[Tensor] = ()
        self.is_readable = False  # between steps: the caches are known to be mapped, and as the last step left them
        self._missed: int | None = None  # the live rows that an audit in advance left out, if there was one
        self._unordered: set[int] = set()  # groups

    def resend_block_tables(self) -> None:
        self._needs_snapshot = True

    def bind(self, caches: dict[int, CacheGroup], loads_blocks: bool, shared_pool: bool) -> None:
        """Call it again whenever the caches move. What they held is then forgotten, but not who holds which block."""
        recurrent = {group: (c.spec, c.views) for group, c in caches.items() if c.spec and c.spec.recurrent}
        self._reads = {group: self._describe(cache.views) for group, cache in caches.items() if group not in recurrent}
        self._written = {group: cache.written for group, cache in caches.items() if cache.written}
        specs = {group: cache.spec for group, cache in caches.items() if cache.spec}
        columns = {group: [self._column(*each) for each in caches[group].views.items()] for group in specs}
        self._layout = CacheLayout(specs, columns, self._limits.max_num_reqs, loads_blocks, shared_pool)
        if specs != self._tables.specs:
            held = self._tables.snapshot().admitted if specs.keys() == self._tables.specs.keys() else []
            self._tables = BlockTables(specs, self._limits.max_num_reqs)
            for request in held:
                self._tables.add_request(request)
        paged = [group for group, spec in specs.items() if not spec.recurrent]
        each = self._budget // 2 if paged and recurrent else self._budget  # for cache rows, and for states
        self._paged = {group: self._most_rows(caches[group], len(paged), each) for group in paged}
        for_states = sys.maxsize if self._reads_all_states else each
        self._states = StateReader(self._buffer, self._limits, recurrent, for_states) if recurrent else None
        self._unordered = {group for group, cache in caches.items() if cache.unordered_loads}
        self._sweeps = {group: Sweep(self._tables, group, *self._paged[group]) for group in paged}
        self._null_strips = {group: self._strips_of_null_block(specs[group]) for group in paged}
        self._needs_snapshot = True

    @property
    def desc_tables(self) -> list[DescTable]:
        states = [*self._states.whole, *self._states.samples] if self._states else []
        return [table for tables in (*self._reads.values(), states) for table in tables]

    def unbind(self) -> None:
        """The caches' memory may be unmapped or freed from now on, until the next `bind`."""
        self._reads, self._states, self._written, self._needs_snapshot = {}, None, {}, True

    def audit_before_free(self, reqs: Iterable[str] | None) -> AuditInputs | None:
        """The final audit of the rows of requests that have ended (None: all), and of rows that left a window.

        It must come before the engine touches the cache again. The result goes in a message of its own.
        """
        final = self._audit_leaving(reqs, self._unordered if reqs is not None else ())
        if final and self._missed is not None:
            final.unaudited = min(final.unaudited, self._missed)
            self._missed -= final.unaudited
        return final if final and (final.audited or final.unaudited) else None

    def audit_in_advance(self) -> AuditInputs | None:
        """The same for all requests, which may yet go on. What it leaves out is counted if they end without a step."""
        if final := self._audit_leaving(None, ()):
            self._missed, final.unaudited = final.unaudited, 0
        return final if final and final.audited else None

    def _audit_leaving(self, reqs: Iterable[str] | None, unsafe_groups: Container[int]) -> AuditInputs | None:
        tables = self._tables
        blind = self._needs_snapshot or self._undelivered or not self.is_readable
        live = tables.req_id_to_index
        leaving = [live[req] for req in (live if reqs is None else reqs) if req in live]
        if not leaving and not tables.slides:
            return None
        final = AuditInputs()
        for group in self._paged:
            slid = [tables.blocks[group][req_index, first:end] for req_index, first, end in tables.slide(group)]
            if slid or leaving:
                slots, unaudited = self._sweeps[group].before_free(slid, leaving, blind or group in unsafe_groups)
                final.unaudited += unaudited
                if len(slots):
                    if not final.audited:
                        self._buffer.begin_between_steps()
                    self._hash(group, slots, final)
        return final

    def release(self, req: str) -> None:
        """The request holds no block from now on."""
        if (req_index := self._tables.req_id_to_index.get(req)) is None:
            return
        self._tables.release(req_index)
        # The ledger applies releases first, so nothing that this request did before may follow one.
        updates = self._inputs.updates
        admitted = [held for held in updates.admitted if held.req_index != req_index]
        if len(admitted) == len(updates.admitted):
            updates.released.append(req_index)
        updates.admitted = admitted
        updates.appended = [each for each in updates.appended if each[0] != req_index]

    def replace_blocks(self, held: RequestBlocks) -> None:
        """Sets a request's whole table. If it was live, the rows that it gives up get no final audit."""
        tables, before = self._tables, {}
        for group in self._paged if held.req in tables.req_id_to_index else ():
            start, length = (values[held.req_index] for values in tables.spans(group))
            rows = np.full(length, held.req_index), np.arange(start, start + length)
            before[group] = rows, tables.slots(group, *rows)
        self.release(held.req)
        tables.add_request(held)
        self._inputs.updates.admitted.append(held)
        for group, (rows, slots) in before.items():
            self._inputs.unaudited += int(np.count_nonzero(slots != tables.slots(group, *rows)))

    def append_blocks(self, req: str, blocks: Blocks) -> None:
        if (req_index := self._tables.req_id_to_index.get(req)) is None:
            return
        self._tables.append_blocks(req_index, blocks)
        updates = self._inputs.updates
        for i, held in enumerate(updates.admitted):
            if held.req_index == req_index:  # the ledger has yet to get its table, and would count these blocks twice
                updates.admitted[i] = held._replace(blocks=[[*a, *b] for a, b in zip(held.blocks, blocks, strict=True)])
                return
        updates.appended.append((req_index, blocks))

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._inputs.updates.copied += pairs

    def before_forward(
        self, batch: Batch, tables: Sequence[Tensor], seq_lens: Tensor, num_accepted_tokens: Tensor | Gather | None
    ) -> None:
        """Hashes the recurrent states that the step is about to read. `tables` are the device's block tables."""
        self._device_tables = tables
        if self._states:
            hits = [held.req_index for held in self._inputs.updates.admitted if held.cached]
            self._inputs.states = self._states.before_forward(batch, tables, seq_lens, hits)
        if num_accepted_tokens is not None:
            self._inputs.num_accepted_tokens = self._buffer.stage_tensor(num_accepted_tokens)

    def after_forward(self, batch: Batch, slots: dict[int, Tensor]) -> None:
        """`slots` are int64 and contiguous, for each group that has them."""
        buffer, inputs = self._buffer, self._inputs
        if self._states:
            self._states.after_forward()
        tokens = int(batch.num_scheduled_tokens.sum())
        if any(len(slots[group]) < tokens for group in self._paged if group in slots):  # or the device would assert
            raise ValueError("a slot mapping is shorter than the batch")
        others = self._tokens_without_fingerprints(tokens)
        for group, index in slots.items():
            if group in self._written:
                index = self._written[group](index)
            for table in self._reads.get(group, ()):
                buffer.fingerprint_cache(table, index, TOKENS)
            if group in self._paged:
                if others is not None:
                    own = index.index_select(0, others)
                    inputs.written[group] = buffer.hash_cache([(table, own) for table in self._reads[group]])
                self._audit(group, batch)
                self._sum_null_block(group)
                if self._layout.loads_blocks:
                    inputs.written_sums[group] = buffer.sum_cache([(table, index) for table in self._reads[group]])
                    self._read_loaded(group)
        for group in self._layout.specs:  # last, as the ledger takes them to say that all of the above was queued
            self._stage_block_table(group, batch, self._device_tables[group])

    def open_step(self) -> None:
        if self._undelivered:  # the ledger missed a step, and a snapshot will replace the changes
            self._inputs, self._needs_snapshot = AuditInputs(), True
        self._undelivered, self._device_tables = True, ()
        self.is_readable, self._missed = True, None

    def begin(self, batch: Batch) -> None:
        self._tables.ends[batch.req_indices] = batch.num_computed_tokens

    def close_step(self, batch: Batch, delivered: bool) -> AuditInputs | None:
        inputs, self._inputs = self._inputs, AuditInputs()
        if delivered and self._needs_snapshot:
            self._needs_snapshot = False
            inputs.layout, inputs.updates = self._layout, self._tables.snapshot()
        self._undelivered = not delivered
        self._tables.ends[batch.req_indices] = batch.num_computed_tokens + batch.num_scheduled_tokens
        return inputs if self._layout.specs else None

    def _describe(self, views: dict[str, Tensor]) -> list[DescTable]:
        return self._buffer.describe_caches([CacheLayer(name, views[name], nth) for nth, name in enumerate(views)])

    def _column(self, name: str, view: Tensor) -> HashColumn:
        width = view.shape[2] * view.shape[3]
        return HashColumn(name, self._buffer.first_element(name, width), width)

    def _tokens_without_fingerprints(self, tokens: int) -> Tensor | None:
        """The ledger takes the other rows' hashes from their fingerprints."""
        taken = self._buffer.row_map[ROW_MAP_HEAD:, TOKENS]
        if not self._paged or len(taken) == tokens:
            return None
        is_left = np.ones(tokens, bool)
        is_left[taken] = False
        return self._buffer.upload(is_left.nonzero()[0])

    def _most_rows(self, cache: CacheGroup, groups: int, budget: int) -> tuple[int, int]:
        row_bytes = sum(view.shape[2] * view.shape[3] * view.element_size() for view in cache.views.values())
        room = self._buffer.audit_room // groups // (4 * len(cache.views))
        wanted = -(-budget // (groups * row_bytes))
        return min(wanted, room), min(wanted * FINAL_AUDIT_BUDGETS, room)

    def _audit(self, group: int, batch: Batch) -> None:
        slots, waiting = self._sweeps[group].next_rows(batch.req_indices if group in self._unordered else None)
        self._inputs.waiting += waiting
        if len(slots):
            self._hash(group, slots, self._inputs)

    def _hash(self, group: int, slots: Ints, inputs: AuditInputs) -> None:
        index = self._buffer.upload(slots)
        inputs.audited[group] = slots, self._buffer.hash_cache([(table, index) for table in self._reads[group]])

    def _strips_of_null_block(self, spec: CacheGroupSpec) -> deque[tuple[int, Tensor]]:
        if spec.null_block is None:
            return deque()
        slots = spec.null_block * spec.block_size + np.arange(spec.block_size)
        strips = np.array_split(slots, -(-len(slots) // _NULL_ROWS))
        return deque((int(strip[0]), self._buffer.upload(strip)) for strip in strips)

    def _sum_null_block(self, group: int) -> None:
        """Attention kernels read it where a table has no block, and a NaN survives being masked by a product."""
        if strips := self._null_strips[group]:
            first, index = strips[0]
            strips.rotate(-1)
            self._inputs.null_sums[group] = first, self._buffer.sum_cache([(t, index) for t in self._reads[group]])

    def _read_loaded(self, group: int) -> None:
        """The whole spans that new requests came with. They share the room of a final audit with the step's sweep."""
        if not (new := [held for held in self._inputs.updates.admitted if held.cached]):
            return
        req_indices, ends = np.array([(held.req_index, held.cached) for held in new]).T
        firsts = self._tables.spans(group)[0][req_indices]
        starts = -(-firsts // SPAN_ROWS) * SPAN_ROWS
        lengths = ((ends - starts) // SPAN_ROWS * SPAN_ROWS).clip(min=0)
        most = self._buffer.audit_room // len(self._paged) // (4 * len(self._layout.columns[group]))
        if group in self._inputs.audited:
            most -= len(self._inputs.audited[group][0])
        count = min(int(lengths.sum()), min(most // 2, self._paged[group][1]) // SPAN_ROWS * SPAN_ROWS)
        self._inputs.unspanned += int((ends - firsts).sum()) - count
        if count:
            owners = req_indices.repeat(lengths)[:count]
            positions = (starts + lengths - lengths.cumsum()).repeat(lengths)[:count] + np.arange(count)
            rows = CacheRows(owners, positions, self._tables.slots(group, owners, positions))
            index = self._buffer.upload(rows.slots)
            reads = [(table, index) for table in self._reads[group]]
            self._inputs.loaded[group] = rows, self._buffer.hash_cache(reads), self._buffer.sum_cache(reads)

    def _stage_block_table(self, group: int, batch: Batch, table: Tensor) -> None:
        """Tables too wide for one step are taken a strip at a time."""
        entries, reqs = self._layout.specs[group].kernel_blocks_per_block, len(batch.reqs)
        used = self._tables.widest(group)
        width = min(used, max(MOST_TABLE_ENTRIES // (len(self._layout.specs) * reqs * entries), 1))
        start = min(int(batch.num_computed_tokens[0]) % -(-used // width) * width, used - width) if width < used else 0
        strip = table.as_strided((reqs, width * entries), table.stride(), table.storage_offset() + start * entries)
        self._inputs.block_tables[group] = start, self._buffer.stage_tensor(strip)
