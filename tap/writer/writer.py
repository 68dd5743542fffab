"""Writes each message to the tap. It shares nothing with the engine's side but the two rings."""

import logging
from dataclasses import replace

import numpy as np

from tapreport.tap.checks.rank import SingleRankChecks
from tapreport.tap.format.prefix_keys import PrefixKeys
from tapreport.tap.format.records import LOST_AUDIT, LOST_DUMP, LOST_STEP, LOST_WEIGHTS, ErrorRecord, Header, Step
from tapreport.tap.messages.audit import AuditMessage
from tapreport.tap.messages.errors import ErrorQueue
from tapreport.tap.messages.protocol import AdapterMessage, Feedback, Message, WeightsMessage
from tapreport.tap.messages.ring import Bytes
from tapreport.tap.messages.step import StepMessage
from tapreport.tap.settings import Settings

from .adapters import Adapters
from .assemble import assemble
from .dump_trigger import DumpTrigger
from .dumps import serialize_dump
from .ledger.resync import LedgerSync
from .sampling.check import SamplingChecker
from .segments import SegmentWriter

_LOST = {StepMessage: LOST_STEP, AuditMessage: LOST_AUDIT, WeightsMessage: LOST_WEIGHTS}


class Writer:
    def __init__(self, settings: Settings, header: Header, numbers: Bytes, vectors: Bytes, log: logging.Logger) -> None:
        """`numbers` and `vectors` are the rings that messages point into."""
        self._header, self._numbers, self._vectors = header, numbers, vectors
        self._errors = ErrorQueue(log)
        self._segments = SegmentWriter(settings.folder, header, settings.max_bytes)
        self._prefix_keys, self._ledger = PrefixKeys(), LedgerSync(header, self._errors)
        self._adapters, self._sampling = Adapters(), SamplingChecker(header)
        self._checks, self._trigger = SingleRankChecks(header), DumpTrigger(header)
        self._last_step = 0
        if error := self._segments.start():
            self._errors.add(0, "the first file", error)
        self.first_path = self._segments.current

    def handle(self, message: Message) -> Feedback:
        """It never raises: a message that cannot be written becomes an error record."""
        feedback = Feedback()
        try:
            if isinstance(message, StepMessage):
                self._write_step(message, feedback)
            elif isinstance(message, AuditMessage):
                self._write_audit(message, feedback)
            elif isinstance(message, WeightsMessage):
                self._write_after(message.step, message.record.encode(message.step))
            elif isinstance(message, AdapterMessage):
                self._prefix_keys.replace_adapter(message.adapter_id, self._adapters.load(message))
            elif isinstance(message, ErrorRecord):
                self._errors.put(message)
        except Exception as error:
            self._errors.add(message.step, _LOST.get(type(message), "a record"), error)
        feedback.stop_holding_rows = not self._trigger.may_dump
        return feedback

    def flush(self) -> None:
        """Writes the error records that are waiting. Those that the disk refuses go on waiting."""
        for record in self._errors.drain():
            try:
                self._segments.write_error(record)
            except OSError:
                self._errors.put(record)

    def close(self) -> None:
        self.flush()
        self._segments.close()

    def _write_step(self, message: StepMessage, feedback: Feedback) -> None:
        feedback.numbers_read = message.numbers.end
        feedback.vectors_read = message.vectors.end if message.vectors else 0
        if not (follows := message.step == self._last_step + 1):
            self._prefix_keys.miss_steps()
        try:
            if self._segments.needs_segment():
                self._segments.open_segment(message.step, self._prefix_keys.snapshot())
        finally:  # the requests' histories must go on even when the disk does not
            data = message.numbers.within(self._numbers)
            step, keys, logits = assemble(message, data, self._prefix_keys, self._adapters)
            step = replace(step, samples=self._sampling.on_step(step, message.batch.req_indices, logits, follows))
            self._last_step = message.step
            step = replace(step, audit=self._ledger.on_step(step, message, data, keys, self._prefix_keys))
            feedback.resend_block_tables = self._ledger.needs_snapshot
            events = self._checks.events(step)
            split_rows, feedback.no_longer_twins = self._trigger.on_step(step, message.selection)
        if split_rows or any(event.is_fault for event in events):
            self._segments.mark_fault()
        self.flush()  # before the step, so that a reader that stops at it has seen its errors
        dump = None
        try:
            dump = self._dump(message, step, split_rows)
        except Exception as error:
            self._errors.add(message.step, LOST_DUMP, error)
        self._segments.write((replace(step, dump=dump) if dump else step).encode())

    def _write_audit(self, message: AuditMessage, feedback: Feedback) -> None:
        data = None
        if message.numbers:
            feedback.numbers_read, data = message.numbers.end, message.numbers.within(self._numbers)
        audit = self._ledger.on_final_audit(message.step, message.audit, data)
        self._write_after(message.step, audit.encode())
        if any(event.is_fault for event in audit.events):
            self._segments.mark_fault()

    def _write_after(self, step: int, line: bytes) -> None:
        if self._segments.needs_segment():
            self._segments.open_segment(step + 1, self._prefix_keys.snapshot())
        self._segments.write(line)

    def _dump(self, message: StepMessage, step: Step, split_rows: list[int]) -> str | None:
        candidates, slots = message.selection.dump_candidates, message.vector_slots
        if not len(candidates):
            return None
        split = np.isin(candidates, split_rows if self._trigger.may_dump else [])
        chosen = message.selection.forced_dump | split
        if not chosen.any():
            return None
        if message.vectors is None:
            raise MemoryError("the ring of vectors was full")
        row_bytes = sum(slot.end - slot.start for slot in slots.values()) // len(candidates)
        self._segments.check_dump_fits(row_bytes * int(chosen.sum()))
        data = message.vectors.within(self._vectors)
        vectors = {name: (slot.raw_rows(data)[chosen], slot.dtype) for name, slot in slots.items()}
        name = self._segments.write_dump(step.step, serialize_dump(self._header, step, candidates[chosen], vectors))
        if split.any():
            self._trigger.count_dump()
        if len(slots) < step.fingerprints.hashes.any(0).sum():
            reason = "its last checkpoints did not fit: narrow VLLM_TAP_ROWS or VLLM_TAP_REQ"
            self._errors.add(step.step, LOST_DUMP, reason)
        return name
