"""Keeps a ledger only while it has seen every step, so that a gap in it never becomes a false alarm."""

from tapreport.tap.format.audit import AuditCounts, AuditRecord
from tapreport.tap.format.prefix_keys import PrefixKeys
from tapreport.tap.format.records import LOST_LEDGER, Header, Step
from tapreport.tap.format.types import Hashes
from tapreport.tap.messages.audit import AuditInputs
from tapreport.tap.messages.errors import ErrorQueue
from tapreport.tap.messages.ring import Bytes
from tapreport.tap.messages.step import Batch, StepMessage

from .kv_blocks import Words
from .ledger import Ledger


class LedgerSync:
    def __init__(self, header: Header, errors: ErrorQueue) -> None:
        self._header, self._errors = header, errors
        self._ledger: Ledger | None = None
        self._hashes: dict[int, Words] = {}  # a new ledger takes these over, as fresh memory is slow to fill
        self._step = 0
        self.needs_snapshot = False

    def on_step(
        self, step: Step, batch: Batch, message: StepMessage, data: Bytes, keys: Hashes, prefix_keys: PrefixKeys
    ) -> AuditRecord | None:
        self.needs_snapshot = False
        if (inputs := message.audit) is None:
            return None
        ledger, self._ledger = self._ledger if step.step == self._step + 1 else None, None
        try:
            ledger = Ledger(inputs.layout, self._header, self._hashes) if inputs.layout else ledger
            if ledger:
                audit = ledger.on_step(step, batch, message, data, keys, prefix_keys)
                self._ledger, self._step = ledger, step.step
                return audit
        except Exception as error:
            self._errors.add(step.step, LOST_LEDGER, error)
        self.needs_snapshot = True
        return AuditRecord(step.step)

    def on_final_audit(self, step: int, inputs: AuditInputs, data: Bytes | None) -> AuditRecord:
        if self._ledger and step == self._step and data is not None:
            return self._ledger.on_final_audit(step, inputs, data)
        unread = sum(len(slots) for slots, _ in inputs.audited.values())
        return AuditRecord(step, AuditCounts(unaudited=inputs.unaudited + unread))
