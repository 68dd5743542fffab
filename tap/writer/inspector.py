"""Follows one rank's requests from message to message, and runs every check on them."""

from dataclasses import replace

from msgspec import structs

from tapreport.tap.checks.rank import SingleRankChecks
from tapreport.tap.format.audit import AuditRecord, Event
from tapreport.tap.format.prefix_keys import PrefixKeys
from tapreport.tap.format.records import Header, NewRequest, Step
from tapreport.tap.messages.audit import AuditMessage
from tapreport.tap.messages.errors import ErrorQueue
from tapreport.tap.messages.protocol import AdapterMessage, Feedback
from tapreport.tap.messages.ring import Bytes
from tapreport.tap.messages.step import Batch, BatchMessage, LostStepMessage, StepMessage

from .adapters import Adapters
from .assemble import assemble, with_input_digests
from .ledger.resync import LedgerSync
from .requests import RequestChanges
from .sampling.check import SamplingChecker
from .twin_splits import TwinSplits

_FROM_FINGERPRINTS = ("nonfinite", "frozen", "pair_split")


class Inspector:
    def __init__(self, header: Header, errors: ErrorQueue) -> None:
        self._prefix_keys, self._ledger = PrefixKeys(), LedgerSync(header, errors)
        self._adapters, self._sampling = Adapters(), SamplingChecker(header)
        self._checks, self._twins = SingleRankChecks(header), TwinSplits(header)
        self._unkeyed, self._unseen = RequestChanges(), RequestChanges()  # by the prefix keys, and by the checks
        self._batch: tuple[int, Batch] | None = None
        self._reported: dict[str, set[str]] = {}  # the kinds of fault, by live request
        self._last_step = self._last_keyed = 0

    def live_requests(self, reqs: list[str] | None) -> list[NewRequest]:
        return self._prefix_keys.snapshot(reqs)

    def on_batch(self, message: BatchMessage) -> None:
        self._unkeyed.add(message.finished, [with_input_digests(new) for new in message.new_requests])
        if (batch := message.batch) is not None:
            if self._batch and self._batch[1].reqs == batch.reqs:  # the checks know a batch by its list
                batch = structs.replace(batch, reqs=self._batch[1].reqs)
            self._batch = message.step, batch

    def on_adapter(self, message: AdapterMessage) -> None:
        self._prefix_keys.replace_adapter(message.adapter_id, self._adapters.load(message))

    def on_lost_step(self, message: LostStepMessage, data: Bytes) -> None:
        batch = self._begin(message.step)
        tokens = message.input_ids.array(data)[: batch.num_scheduled_tokens.sum()]
        computed = message.num_computed_tokens.array(data)[: len(batch.reqs)]
        self._prefix_keys.feed(batch.reqs, batch.num_scheduled_tokens, computed.astype(int), tokens.astype(int))
        self._last_keyed = message.step

    def on_step(self, message: StepMessage, data: Bytes, feedback: Feedback) -> tuple[Step, list[Event], list[int]]:
        """The step, its new faults, and the fingerprinted rows at which twins first split."""
        batch = self._begin(message.step)
        step, keys, logits = assemble(message, batch, data, self._unseen.take(), self._prefix_keys, self._adapters)
        follows, self._last_step, self._last_keyed = step.step == self._last_step + 1, step.step, step.step
        samples = self._sampling.on_step(step, batch.req_indices, logits, follows)
        step = step.updated(
            samples=samples, audit=self._ledger.on_step(step, batch, message, data, keys, self._prefix_keys)
        )
        feedback.resend_block_tables = self._ledger.needs_snapshot
        for req in step.finished:
            self._reported.pop(req, None)
        splits = self._twins.on_step(step, message.selection)
        feedback.no_longer_twins += splits.no_longer_twins
        faults = self._new_faults([*self._checks.events(step), *splits.events])
        if found := [event for event in faults if event.kind in _FROM_FINGERPRINTS and event.req]:
            step = replace(step, found=found)
        return step, faults, splits.rows

    def on_final_audit(self, message: AuditMessage, data: Bytes | None) -> tuple[AuditRecord, list[Event]]:
        audit = self._ledger.on_final_audit(message.step, message.audit, data)
        return audit, self._new_faults(audit.events)

    def take_admitted(self) -> list[NewRequest]:
        """Those that no step has had."""
        self._key_requests()
        changes = self._unseen.take()
        self._unseen.add(*changes)
        return changes[1]

    def _begin(self, step: int) -> Batch:
        if self._batch is None or self._batch[0] != step:
            raise ValueError("the step's batch did not reach the writer")
        if step != self._last_keyed + 1:
            self._prefix_keys.miss_steps()
        self._key_requests()
        return self._batch[1]

    def _key_requests(self) -> None:
        finished, admitted = self._unkeyed.take()
        admitted = [self._adapters.identify(request) for request in admitted]
        self._prefix_keys.update(finished, admitted)
        self._unseen.add(finished, admitted)

    def _new_faults(self, events: list[Event]) -> list[Event]:
        """A fault that persists counts once for each request."""
        fresh = []
        for event in events:
            if event.is_fault and event.kind not in (kinds := self._reported.setdefault(event.req, set())):
                kinds.add(event.kind)
                fresh.append(event)
        return fresh
