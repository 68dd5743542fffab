"""Follows all cache groups from step to step, and turns what they show into events."""

from collections.abc import Iterable, Iterator

import numpy as np

from tapreport.tap.format.audit import AuditCounts, AuditRecord, CacheSpans, Event
from tapreport.tap.format.prefix_keys import PrefixKeys
from tapreport.tap.format.records import Header, Step
from tapreport.tap.format.types import Hashes
from tapreport.tap.messages.audit import AuditInputs, CacheLayout
from tapreport.tap.messages.block_tables import BlockTables, BlockTableUpdates
from tapreport.tap.messages.ring import Bytes
from tapreport.tap.messages.step import Batch, StepMessage

from .hashes import state_hashes, written_hashes
from .kv_blocks import KVBlockLedger, Words
from .spans import SpanWriter
from .sparse_plans import short_plans
from .states import StateLedger


class Ledger:
    """It must see every step from the one that brought its layout. After a gap, make a new one."""

    def __init__(self, layout: CacheLayout, header: Header, hashes: dict[int, Words]) -> None:
        """`hashes` has room for each group's, with any contents. What does not fit is replaced."""
        self._reported: dict[str, set[str]] = {}  # the kinds, by live request
        self._tables = tables = BlockTables(layout.specs, layout.max_num_reqs)
        arguments = {g: (g, tables, layout.columns[g], layout.loads_blocks) for g in layout.specs}
        blocks = max((spec.num_blocks for spec in layout.specs.values()), default=0)
        pool = np.zeros(blocks, np.int32)
        for group, spec in layout.specs.items():
            shape = spec.num_blocks * spec.block_size, len(layout.columns[group])
            if not spec.recurrent and (group not in hashes or hashes[group].shape != shape):
                hashes[group] = np.zeros(shape, np.int32)
        self._kv_blocks = {
            group: KVBlockLedger(
                *arguments[group], pool if layout.shared_pool else pool.copy(), hashes[group], self._reported
            )
            for group, spec in layout.specs.items()
            if not spec.recurrent
        }
        self._states = {g: StateLedger(*arguments[g]) for g, spec in layout.specs.items() if spec.recurrent}
        places = {checkpoint.name: place for place, checkpoint in enumerate(header.checkpoints)}
        self._columns = {group: [places[each.checkpoint] for each in own] for group, own in layout.columns.items()}
        self._spans = {
            group: SpanWriter(group, tables, kv_blocks, self._columns[group])
            for group, kv_blocks in self._kv_blocks.items()
            if layout.loads_blocks
        }

    def on_step(
        self, step: Step, batch: Batch, message: StepMessage, data: Bytes, keys: Hashes, prefix_keys: PrefixKeys
    ) -> AuditRecord:
        """`data` is the message's slice of the ring, and `keys` has an entry for each token."""
        inputs, index_of = message.audit, self._tables.req_id_to_index
        assert inputs is not None
        if inputs.block_tables.keys() != self._tables.specs.keys():
            raise ValueError("the step's cache writes were not recorded")
        counts = AuditCounts(waiting=inputs.waiting, unaudited=inputs.unaudited, unspanned=inputs.unspanned)
        if prefix_keys.inexact:
            keys = keys * np.array([req not in prefix_keys.inexact for req in step.reqs])[step.token_to_req]
        # The host counts drafts that were rejected since, and the step's window starts that much earlier.
        ends = self._tables.ends
        ends[batch.req_indices] = np.minimum(ends[batch.req_indices], step.device_computed)
        events = self._apply(inputs.updates, step, is_snapshot=inputs.layout is not None)
        spans: list[CacheSpans] = []
        hits = {
            new.req: prefix_keys.exact_keys(new.req, new.cached)
            for new in step.admitted
            if new.cached and new.req in step.reqs
        }
        events += self._compare_tables(step, batch, inputs, data, counts)
        for group, kv_blocks in self._kv_blocks.items():
            slots = message.tensors.slot_mappings[group].array(data)[: len(keys)]
            hashes = written_hashes(step, self._columns[group], inputs.written.get(group), data)
            events += kv_blocks.write(step, batch.req_indices[step.token_to_req], slots, keys, hashes, counts)
            for req, earlier in hits.items():  # after the writes: a hit may be on blocks of this same step
                events += kv_blocks.check_hit(index_of[req], earlier, step, counts)
            if group in self._spans:
                sums = inputs.written_sums[group].array(data)[: len(keys)]
                spans += self._spans[group].written(step, batch.req_indices[step.token_to_req], slots, keys, sums)
        for group, (rows, *read) in inputs.loaded.items():
            spans += self._spans[group].loaded(rows, read[0].array(data), read[1].array(data), prefix_keys)
        for group, (first_slot, null_sums) in inputs.null_sums.items():
            events += self._kv_blocks[group].check_null_block(first_slot, null_sums.array(data), step.step, counts)
        for group, before, after in state_hashes(
            step, batch, inputs, data, {g: self._columns[g] for g in self._states}
        ):
            states = self._states[group]
            events += states.check(step, batch, before, counts)
            for req, earlier in hits.items():
                events += states.check_hit(index_of[req], earlier, before[step.reqs.index(req)], step, counts)
            states.write(step, batch, after, keys)
        events += self._audit(step.step, inputs, data, counts)
        events += short_plans(step, message.tensors.attention_plans, data, counts)
        self._tables.ends[batch.req_indices] = batch.num_computed_tokens + batch.num_scheduled_tokens
        return AuditRecord(step.step, counts, self._unreported(events), spans)

    def on_final_audit(self, step: int, inputs: AuditInputs, data: Bytes) -> AuditRecord:
        """Between step `step` and the next."""
        counts = AuditCounts(unaudited=inputs.unaudited)
        return AuditRecord(step, counts, self._unreported(self._audit(step, inputs, data, counts)))

    def _audit(self, step: int, inputs: AuditInputs, data: Bytes, counts: AuditCounts) -> list[Event]:
        events = []
        for group, (slots, hashes) in inputs.audited.items():
            events += self._kv_blocks[group].audit(slots, hashes.array(data), step, counts)
        return events

    def _unreported(self, events: Iterable[Event]) -> list[Event]:
        """A fault that persists is reported once for each request."""
        fresh = []
        for event in events:
            reported = [self._reported.setdefault(req, set()) for req in event.victims or [event.req]]
            if any(event.kind not in kinds for kinds in reported):
                fresh.append(event)
            for kinds in reported:
                kinds.add(event.kind)
        return fresh

    def _apply(self, updates: BlockTableUpdates, step: Step, is_snapshot: bool) -> list[Event]:
        tables = self._tables
        self._release(updates.released, step.step - 1)
        for held in updates.admitted:
            tables.add_request(held)
        events: list[Event] = []
        # Groups whose new blocks nobody holds need no look at each request.
        quiet = {
            group
            for group, kv_blocks in self._kv_blocks.items()
            if updates.appended
            and kv_blocks.assign_unheld([b for _, blocks in updates.appended for b in blocks[group]])
        }
        for req_index, blocks in updates.appended:
            counts = {group: own.item(req_index) for group, own in tables.num_blocks.items() if group not in quiet}
            tables.append_blocks(req_index, blocks)
            events += self._assign(req_index, counts, 0, step.step) if counts else ()
        new = {request.req for request in step.admitted}
        for req_index, _, cached, _ in updates.admitted:
            firsts = {
                g: -(-cached // p.block_size) if p.recurrent else cached // p.block_size
                for g, p in tables.specs.items()
            }
            found = list(self._assign(req_index, firsts, cached, step.step))
            # In a snapshot, older requests' unwritten blocks may be another's prefix hit.
            events += found if not is_snapshot or tables.reqs[req_index] in new else []
        for req_index, _, cached, _ in updates.admitted:  # last, as a hit may be on blocks that this step hands out
            for group, kv_blocks in self._kv_blocks.items():
                first, end = tables.firsts[group][req_index], cached // tables.specs[group].block_size
                kv_blocks.share(tables.blocks[group][req_index, first:end].astype(np.int64))
        for source, target in updates.copied:
            for kv_blocks in self._kv_blocks.values():
                kv_blocks.copy(source, target)
            for states in self._states.values():
                states.forget_blocks(target)
        return events

    def _release(self, req_indices: list[int], last_step: int) -> None:
        tables = self._tables
        for group, kv_blocks in self._kv_blocks.items():
            for req_index, first, end in tables.slide(group):
                kv_blocks.release(tables.blocks[group][req_index, first:end].astype(np.int64))
        for req_index in req_indices:
            for kv_blocks in self._kv_blocks.values():
                kv_blocks.end_request(req_index, last_step)
            for states in self._states.values():
                states.forget_request(req_index)
            self._reported.pop(tables.reqs[req_index], None)
            tables.release(req_index)

    def _assign(self, req_index: int, firsts: dict[int, int], cached: int, step: int) -> Iterator[Event]:
        """The request will write to its blocks from each group's column in `firsts` on."""
        ends = {group: int(num_blocks[req_index]) for group, num_blocks in self._tables.num_blocks.items()}
        for group, kv_blocks in self._kv_blocks.items():
            if group in firsts and firsts[group] < ends[group]:
                yield from kv_blocks.assign(req_index, firsts[group], ends[group], cached, step)
        for group, states in self._states.items():
            blocks = self._tables.blocks[group][req_index, firsts[group] : ends[group]].astype(np.int64)
            states.assign(blocks, self._tables.reqs[req_index])

    def _compare_tables(
        self, step: Step, batch: Batch, inputs: AuditInputs, data: Bytes, counts: AuditCounts
    ) -> Iterator[Event]:
        """The block tables that attention was given, against the scheduler's."""
        tables, req_indices = self._tables, batch.req_indices
        for group, (start, slot) in inputs.block_tables.items():
            spec, given = tables.specs[group], slot.array(data)
            per_block = spec.kernel_blocks_per_block
            columns, parts = np.divmod(np.arange(given.shape[1]), per_block)
            columns += start
            blocks = tables.blocks[group][req_indices, start : start + given.shape[1] // per_block]
            if per_block > 1:
                blocks = blocks.repeat(per_block, 1)
            firsts, ends = tables.firsts[group][req_indices, None], tables.num_blocks[group][req_indices, None]
            if per_block == 1 and not (spec.recurrent or spec.sliding_window_reach) and given.shape[1]:
                # The usual case, told quickly: each row is the same up to its end.
                widths, differs = np.minimum(np.maximum(ends[:, 0] - start, 0), given.shape[1]), given != blocks
                places = differs.argmax(1)
                if not (differs[np.arange(len(places)), places] & (places < widths)).any():
                    counts.tables += int(widths.sum())
                    continue
            live = (columns >= firsts) & (columns < ends) & spec.is_real(blocks)
            wrong = live & (given != blocks * per_block + parts.astype(np.int32))
            counts.tables += int(np.count_nonzero(live))
            for request in np.flatnonzero(wrong.any(1)).tolist():
                i = wrong[request].argmax()
                pos = int(columns[i]) * spec.block_size
                detail = {"block": int(given[request, i]) // per_block, "expected": int(blocks[request, i])}
                yield Event("stale_block_table", step.reqs[request], pos, step.step, detail=detail)
