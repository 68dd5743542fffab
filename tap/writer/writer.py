"""Checks each message and writes it to the tap. It shares nothing with the engine's side but the two rings."""

import logging
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tapreport.tap.control import Answer, ControlFile
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import LOST_AUDIT, LOST_DUMP, LOST_STEP, LOST_WEIGHTS, AbruptEnd
from tapreport.tap.format.weights import with_totals
from tapreport.tap.messages.audit import AuditMessage
from tapreport.tap.messages.errors import ErrorQueue
from tapreport.tap.messages.protocol import (
    AdapterMessage,
    EndMessage,
    ErrorMessage,
    Feedback,
    Message,
    SettingsMessage,
    StartMessage,
    WeightsMessage,
)
from tapreport.tap.messages.ring import Bytes, RingSlice
from tapreport.tap.messages.shared import SharedRing
from tapreport.tap.messages.step import BatchMessage, LostStepMessage, StepMessage
from tapreport.tap.settings import SettingError, SettingsChange

from .alerts import Alerts, announce
from .dumps import Dumps
from .history import History
from .inspector import Inspector

_LOST = {StepMessage: LOST_STEP, AuditMessage: LOST_AUDIT, WeightsMessage: LOST_WEIGHTS}
_CONTROL_SECONDS = 0.1
_ANSWER_BYTES = 4 << 20  # of the ring, after which the engine should hear that they are free


class Writer:
    def __init__(self, start: StartMessage, numbers: SharedRing, vectors: SharedRing, log: logging.Logger) -> None:
        """`numbers` and `vectors` are the rings that messages point into."""
        self._header, self._settings, self._numbers, self._vectors = start.header, start.settings, numbers, vectors
        self._errors = ErrorQueue(log)
        self._inspector = Inspector(start.header, self._errors)
        self._history = History(start.settings, start.header, self._inspector.live_requests, self._errors)
        self._dumps = Dumps(start.header, self._history.segments)
        self._alerts = Alerts(start.settings.folder, start.header.rank)
        self._control, self._looked = ControlFile(start.settings.folder, start.changes_read), 0.0
        self._in_flight: BatchMessage | None = None
        self._step, self._live, self._has_crashed = start.step, start.live, False
        self._numbers_read = self._vectors_read = self._answered = 0
        try:
            if start.step:
                self._history.segments.adopt()
            self._history.roll(start.step + 1)
        except OSError as error:  # each step tries again
            self._errors.add(start.step, "the first file", error)
        self._feedback = Feedback(path=str(self._history.segments.current).encode(errors="replace").decode())

    def has_arrived(self, message: Message) -> bool:
        """Whether the device has copied the message's tensors."""
        numbers, vectors = getattr(message, "numbers", None), getattr(message, "vectors", None)
        return all(
            not part or part.end <= ring.arrived[0]
            for part, ring in ((numbers, self._numbers), (vectors, self._vectors))
        )

    def never_arrived(self, message: Message) -> None:
        self.record_error(
            _LOST.get(type(message), "a record"), "the engine ended before the device had copied it", message
        )

    def record_error(self, lost: str, error: str | BaseException, message: Message | None = None) -> None:
        self._errors.add(getattr(message, "step", self._step), lost, error)

    def handle(self, message: Message) -> None:
        """It never raises: a message that cannot be written becomes an error record."""
        try:
            self._dispatch(message)
        except Exception as error:
            self.record_error(_LOST.get(type(message), "a record"), error, message)

    @property
    def is_due(self) -> bool:
        """Whether the engine should get an answer before the next message is handled."""
        return self._numbers_read - self._answered > _ANSWER_BYTES or self._feedback.resend_block_tables

    def take_feedback(self) -> Feedback:
        feedback, self._feedback, self._answered = self._feedback, Feedback(), self._numbers_read
        feedback.numbers_read, feedback.vectors_read = self._history.release(self._numbers_read), self._vectors_read
        feedback.step, feedback.stop_holding_rows = self._step, not self._dumps.may_dump_splits
        return feedback

    def look_around(self) -> None:
        """Call it often, and also while no message comes."""
        self._write_errors()
        self._alerts.summarize()
        if (now := time.monotonic()) - self._looked >= _CONTROL_SECONDS:
            self._looked = now
            for change in self._control.read():
                if isinstance(change, SettingsChange):
                    self._take_change(change)

    def engine_died(self) -> None:
        if not self._has_crashed:
            self.handle(EndMessage(self._step, ""))

    def close(self) -> None:
        self._write_errors()
        self._alerts.summarize(is_last=True)
        with suppress(OSError):
            self._history.close()

    def _dispatch(self, message: Message) -> None:
        match message:
            case BatchMessage():
                self._in_flight, self._live = message if message.batch else None, message.live
                self._has_crashed = self._has_crashed and not message.batch
                self._inspector.on_batch(message)
            case StepMessage():
                self._write_step(message)
            case LostStepMessage():
                self._in_flight = None
                self._inspector.on_lost_step(message, self._read(message.numbers))
            case AuditMessage():
                data = self._read(message.numbers) if message.numbers else None
                audit, faults = self._inspector.on_final_audit(message, data)
                try:
                    self._history.write_audit(audit, faults)
                finally:
                    self._alert(faults, message.step)
            case WeightsMessage():
                described = message.record.tensors
                totals = np.ndarray((len(described), 3), np.int64, self._read(message.numbers))
                record = replace(message.record, tensors=with_totals(described, totals))
                self._history.write_after(message.step, record.encode(message.step))
            case AdapterMessage():
                self._inspector.on_adapter(message)
            case SettingsMessage():
                self._history.change_settings(message.settings)
                self._history.roll(message.step + 1)
            case ErrorMessage():
                self._errors.put(message.record)
                if (
                    self._in_flight
                    and message.record.lost == LOST_STEP
                    and message.record.last_step == self._in_flight.step
                ):
                    self._in_flight = None
            case EndMessage() if message.error is not None:
                self._write_abrupt_end(message.step, message.error or None)

    def _read(self, numbers: RingSlice) -> Bytes:
        self._numbers_read = numbers.end
        return numbers.within(self._numbers.bytes)

    def _write_step(self, message: StepMessage) -> None:
        self._step, self._in_flight, data = message.step, None, self._read(message.numbers)
        self._vectors_read = message.vectors.end if message.vectors else self._vectors_read
        step, faults, split_rows = self._inspector.on_step(message, data, self._feedback)
        try:
            vectors = message.vectors.within(self._vectors.bytes) if message.vectors else None
            dump = self._dumps.write(message, step, vectors, split_rows, self._errors)
            step = replace(step, dump=dump) if dump else step
        except Exception as error:
            self._errors.add(message.step, LOST_DUMP, error)
        self._write_errors()  # before the step, so that a reader that stops at it has seen its errors
        try:
            self._history.write_step(step, message.numbers, faults, bool(message.selection.forced_dump.any()))
        finally:
            self._alert(faults, step.step)

    def _alert(self, faults: list[Event], step: int) -> None:
        for event in faults:
            self._alerts.alert(event, step)

    def _write_abrupt_end(self, step: int, error: str | None) -> None:
        end = AbruptEnd(step, round(time.time(), 3), error, self._live, admitted=self._inspector.take_admitted())
        if self._in_flight and (batch := self._in_flight.batch):
            counts, computed = batch.num_scheduled_tokens.tolist(), batch.num_computed_tokens.tolist()
            end = replace(end, step=self._in_flight.step, reqs=batch.reqs, counts=counts, host_computed=computed)
        self._in_flight, self._has_crashed = None, True
        self._history.write_abrupt_end(end)
        announce(f"rank {self._header.rank}'s engine ended abruptly at step {end.step}; run: {self._alerts.command}")

    def _write_errors(self) -> None:
        """Those that the disk refuses go on waiting."""
        if not (records := self._errors.drain()):
            return
        segments, is_said = self._history.segments, True
        for record in records:
            try:
                segments.write_error(record)
            except OSError:
                self._errors.put(record)
                is_said = False
        with suppress(OSError):
            if is_said:
                segments.nothing_is_unsaid()

    def _take_change(self, change: SettingsChange) -> None:
        """The engine applies it before its next step, and then sends the settings."""
        flushed = 0
        try:
            settings, self._settings = self._settings, self._settings.changed(change)
            self._feedback.changes.append(change)
            self._feedback.changes_read = self._control.offset
            if change.vectors is not None:
                self._dumps.start_again()
            if settings != self._settings:
                now = f"level {self._settings.level_name}, req {self._settings.req!r}"
                announce(f"rank {self._header.rank} is now at {now}, vectors {self._settings.describe()['vectors']}")
            flushed = self._history.flush() if change.flush else 0
            self._control.append(
                Answer(change.id, self._header.run, self._header.rank, self._settings.level_name, flushed)
            )
        except (SettingError, OSError) as error:
            announce(f"rank {self._header.rank} could not follow {self._control.path}: {error}")
