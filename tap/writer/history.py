"""Decides what is written of each step at the present level, and keeps the last steps for evidence."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tapreport.tap.format.audit import AuditCounts, AuditRecord, Event
from tapreport.tap.format.digests import RankDigest
from tapreport.tap.format.journal.encoder import JournalEncoder
from tapreport.tap.format.records import JOURNAL, LOST_EVIDENCE, STEPS, AbruptEnd, Header, NewRequest, Step
from tapreport.tap.messages.errors import ErrorQueue
from tapreport.tap.messages.ring import HELD_BYTES, RingSlice
from tapreport.tap.settings import Settings

from .budget import Signature
from .requests import RequestChanges
from .segments import SegmentWriter

_HELD_STEPS = 64
_BYTES_PER_FINGERPRINT, _BYTES_PER_TOKEN, _BYTES_PER_LINE = 64, 100, 400  # about, in a full line
# Evidence of a fault like an earlier one may take one step in so many, and may have saved up so many steps.
_REPEAT_EVERY, _MOST_SAVED = 16, 4 * _HELD_STEPS
_MOST_SIGNATURES = 4096
_MOST_VICTIMS = 16  # whose tokens go into the evidence
_COUNTS_EVERY = 64  # steps, on a rank that writes only digests

LiveRequests = Callable[[list[str] | None], list[NewRequest]]  # those named with their tokens, or else all without


class _Held(NamedTuple):
    step: Step  # its fingerprints are still in the ring
    offset: int


class History:
    def __init__(self, settings: Settings, header: Header, live: LiveRequests, errors: ErrorQueue) -> None:
        self._header, self._live, self._errors = header, live, errors
        self.segments = SegmentWriter(settings.folder, header, settings.max_bytes)
        self._encoder = JournalEncoder()
        # A connector's loads are checked from each rank's own spans.
        self._writes_digests = header.coords.tp > 0 and not header.engine.get("kv_connector")
        self._unwritten, self._counts = RequestChanges(), AuditCounts()
        self._held: deque[_Held] = deque(maxlen=_HELD_STEPS)
        self._signatures: set[Signature] = set()
        self._saved, self._last_step, self._last_evidence = float(_MOST_SAVED), 0, 0
        self.change_settings(settings)

    def change_settings(self, settings: Settings) -> None:
        """They take effect with the next segment, which the next line then opens."""
        holds = STEPS if settings.output == "fingerprints" else JOURNAL
        self.segments.header = replace(
            self._header, level=settings.level_name, settings=settings.describe(), holds=holds
        )

    @property
    def is_journal(self) -> bool:
        return self.segments.header.holds == JOURNAL

    def release(self, read: int) -> int:
        """Lets go of the steps that lie too far before that offset of the ring. Returns the first that it needs."""
        while self._held and read - self._held[0].offset > HELD_BYTES:
            self._held.popleft()
        return self._held[0].offset if self._held else read

    def roll(self, first_step: int) -> None:
        """Opens a segment if one is due. If that fails, the last one goes on where it can."""
        if self.segments.needs_segment():
            try:
                if self.segments.open_segment(first_step, self._live(None)):
                    self._encoder = JournalEncoder()
            except OSError:
                if not self.segments.has_segment:
                    raise

    def write_step(self, step: Step, numbers: RingSlice, faults: list[Event], is_asked: bool) -> None:
        """`faults` are the new ones. `is_asked` says that its fingerprints are wanted even in a journal."""
        self._unwritten.add(step.finished, step.admitted)
        finished, admitted = self._unwritten.take()
        if (len(finished), len(admitted)) != (len(step.finished), len(step.admitted)):
            step = replace(step, finished=finished, admitted=admitted)
        self._held.append(_Held(step, numbers.offset))
        self._saved = min(self._saved + 1 / _REPEAT_EVERY, _MOST_SAVED)
        try:
            self._last_step = step.step
            self.roll(step.step)
            if faults or (is_asked and self.is_journal):  # first, so that whoever sees the step finds its evidence
                self._try_evidence(faults)
            self._write(step, bool(faults))
        except Exception:
            self._unwritten.add(finished, admitted)
            raise

    def write_audit(self, audit: AuditRecord, faults: list[Event]) -> None:
        if self.is_journal and self._writes_digests and not audit.events:
            self._count(audit)
        else:
            self.write_after(audit.step, audit.encode())
        if faults:
            self._try_evidence(faults, replace(audit, counts=AuditCounts()).encode())

    def write_after(self, step: int, line: bytes) -> None:
        self.roll(step + 1)
        self.segments.write(line)

    def write_abrupt_end(self, end: AbruptEnd) -> None:
        self._unwritten.add([], end.admitted)
        line = replace(end, admitted=self._unwritten.take()[1]).encode()
        self.write_after(self._last_step, line)
        if self.is_journal:
            self._try_evidence([])

    def flush(self) -> int:
        """Writes the steps that wait in memory, if only a journal has them. Returns how many."""
        return self._write_evidence([]) if self.is_journal else 0

    def _try_evidence(self, faults: list[Event], last_line: bytes = b"") -> None:
        try:
            self._write_evidence(faults, last_line)
        except OSError as error:
            self._errors.add(self._last_step, LOST_EVIDENCE, error)

    def _write_evidence(self, faults: list[Event], last_line: bytes = b"") -> int:
        signatures = {(event.kind, next(iter(event.checkpoints), "")) for event in faults}
        steps = self._latest_steps()
        if faults and signatures <= self._signatures:
            if self._saved < len(steps):
                return 0
            self._saved -= len(steps)
        if len(self._signatures) < _MOST_SIGNATURES:
            self._signatures |= signatures
        if steps or last_line:
            first = steps[0].step if steps else self._last_evidence + 1
            victims = list(dict.fromkeys(req for event in faults for req in event.victims))[:_MOST_VICTIMS]
            data = b"".join([*(step.encode() for step in steps), last_line])
            self._last_evidence = steps[-1].step if steps else self._last_evidence
            self.segments.write_evidence(range(first, self._last_evidence + 1), data, signatures, self._live(victims))
        return len(steps)

    def close(self) -> None:
        try:
            self._write_counts()
            if self.segments.header_is_stale:
                self.roll(self._last_step + 1)
        finally:
            self.segments.close()

    def _latest_steps(self) -> list[Step]:
        """Those that are not evidence yet, within one fault's share. A break shows only against the step before."""
        steps: list[Step] = []
        size = 0
        for step, _ in reversed(self._held):
            size += (
                _BYTES_PER_FINGERPRINT * step.fingerprints.hashes.size
                + _BYTES_PER_TOKEN * len(step.tokens)
                + _BYTES_PER_LINE
            )
            if step.step <= self._last_evidence or (len(steps) >= 2 and size > self.segments.evidence_bytes):
                break
            steps.append(step)
        return steps[::-1]

    def _write(self, step: Step, has_faults: bool) -> None:
        digest = RankDigest.of(step, *self._header.digest_columns)
        has_events = has_faults or bool(step.audit and step.audit.events)
        if not self._writes_digests:
            line = self._encoder.encode(step, digest)
        elif has_events:  # the first rank has the prompts
            line = JournalEncoder().encode(replace(step, admitted=[]), digest)
        else:
            line = digest.encode()
        try:
            self.segments.write(line if self.is_journal else _without_found(step).encode(), line)
        except Exception:
            self._encoder = JournalEncoder()
            raise
        if self._writes_digests and self.is_journal and not has_events and step.audit:
            self._count(step.audit)
            if step.step % _COUNTS_EVERY == 0:
                self._write_counts()

    def _count(self, audit: AuditRecord) -> None:
        for name, number in vars(audit.counts).items():
            if number and name != "waiting":
                setattr(self._counts, name, getattr(self._counts, name) + number)

    def _write_counts(self) -> None:
        counts, self._counts = self._counts, AuditCounts()
        if counts != AuditCounts():
            self.write_after(self._last_step, AuditRecord(self._last_step, counts).encode())


def _without_found(step: Step) -> Step:
    """With every step's fingerprints, the report judges for itself."""
    return replace(step, found=None) if step.found else step
