"""Streams a run's steps, with the ranks side by side."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from tapreport.analyze.result.errors import WRONG_SHAPE, HiddenHeaderError, InputError, VanishedError, wrong_shape
from tapreport.tap.format.audit import AuditRecord
from tapreport.tap.format.codec import decode, decode_between_steps, decode_step
from tapreport.tap.format.digests import KEY as DIGEST
from tapreport.tap.format.digests import RankDigest
from tapreport.tap.format.journal.decoder import JournalDecoder
from tapreport.tap.format.journal.encoder import KEY as JOURNAL_LINE
from tapreport.tap.format.records import EVIDENCE, JOURNAL, AbruptEnd, ErrorRecord
from tapreport.tap.format.step_range import StepRange
from tapreport.tap.format.weights import WeightsRecord

from .foreign import Record
from .lines import TapFile, line_number, locate, open_file, parse_line, refuse_deep
from .seek import seek_keyframe, seek_step, step_number
from .segments import Segment
from .skim import skim_step

R = TypeVar("R", bound=Record)
BetweenSteps = AuditRecord | WeightsRecord | AbruptEnd
Place = tuple[int, int]  # a segment's index, and a line's offset in its file

# A step that has lost one of these is damaged, and must not pass for another kind of record.
_STEP_KEYS = frozenset({"reqs", "positions", "seq_lens"})
_WRITER_LAG = 32  # steps by which an `err` record is looked for ahead of its own


@dataclass(frozen=True)
class StepGroup(Generic[R]):
    """One step of one replica, on each rank that recorded it."""

    step: int
    records: dict[int, R]  # by rank, ascending
    places: dict[int, Place]
    digests: dict[int, RankDigest] = field(default_factory=dict)  # of the ranks whose journal has no more than that

    @property
    def first_rank(self) -> R:
        """The lowest rank's record."""
        return next(iter(self.records.values()))


@dataclass
class Skipped:
    """Lines of one file that held no usable record."""

    first_line: int
    count: int = 0
    damaged: int = 0  # those that began like a record


class RankStream(Generic[R]):
    def __init__(
        self,
        segments: list[Segment],
        steps: StepRange,
        on_error: Callable[[ErrorRecord], None] = lambda record: None,
        on_between_steps: Callable[[int, BetweenSteps], None] | None = None,
        skim: bool = True,
    ) -> None:
        """`on_between_steps` is given the number of the step before the record. Without it, such lines are ignored.

        `skim` passes over what is seldom needed: our sketches are read only on demand, and other formats leave it out.
        """
        self._segments, self._steps, self._skim = segments, steps, skim
        self._on_error, self._on_between_steps = on_error, on_between_steps
        self._first = steps.first or 0
        self.skipped: dict[Path, Skipped] = {}
        self.unfinished: set[Path] = set()  # files in which the run's last line is cut short
        self.goes_on = False  # whether it has steps after the range
        self._journal = JournalDecoder(0)  # of the journal segment that is being read

    @property
    def known_steps(self) -> int:
        """How many steps came before the last segment, which may itself have none."""
        last = self._segments[-1].header if self._segments[-1].holds != EVIDENCE else None
        return last.first_step - 1 if last else 0

    def __iter__(self) -> Iterator[tuple[R, Place]]:
        """The steps that were written whole or to a journal."""
        return ((record, place) for record, place in self.with_digests() if not isinstance(record, RankDigest))

    def with_digests(self) -> Iterator[tuple[R | RankDigest, Place]]:
        """Evidence takes the place of the journal's record of the same step."""
        indices = range(len(self._segments))
        evidence = self._in_order([index for index in indices if self._segments[index].holds == EVIDENCE])
        head = next(evidence, None)
        for record, place in self._in_order([index for index in indices if self._segments[index].holds != EVIDENCE]):
            replaced = False
            while head and head[0].step <= record.step:
                replaced = head[0].step == record.step
                yield head
                head = next(evidence, None)
            if not replaced:
                yield record, place
        if head:
            yield head
            yield from evidence

    def _in_order(self, indices: list[int]) -> Iterator[tuple[R | RankDigest, Place]]:
        last = thinned = 0
        for index, after in zip(indices, [*indices[1:], None], strict=False):
            segment, following = self._segments[index], None if after is None else self._segments[after].header
            if following and following.first_step <= self._first:
                continue
            for record, offset in self._records(segment):
                if record.step not in self._steps:
                    self.goes_on = True
                    return
                if last and record.step <= last:
                    if segment.holds == JOURNAL or record.step > thinned:
                        self._skip(segment, offset, damaged=True)
                    continue
                last = record.step
                thinned = last if segment.holds == JOURNAL else thinned
                yield record, (index, offset)

    def reread(self, place: Place) -> R:
        segment = self._segments[place[0]]
        with open_file(segment.path, self._skims(segment)) as file:
            record, _ = self._read(segment, file, place[1])
        if record is None:
            raise InputError(f"{segment.path} changed while it was being read")
        return cast(R, record)

    def _skims(self, segment: Segment) -> bool:
        return self._skim and segment.header is not None and segment.holds != JOURNAL

    def _records(self, segment: Segment) -> Iterator[tuple[R | RankDigest, int]]:
        # A live server's disk budget may remove a segment, whose steps are then reported missing.
        with suppress(VanishedError), open_file(segment.path, self._skims(segment)) as file:
            offset = self._start_of(segment, file)
            while segment.end is None or offset < segment.end:
                record, following = self._read(segment, file, offset)
                if following == offset:
                    return
                if record is not None and record.step >= self._first:
                    yield record, offset
                offset = following

    def _start_of(self, segment: Segment, file: TapFile) -> int:
        """The offset to read a segment from."""
        target = self._first - (_WRITER_LAG if segment.header else 0)
        if segment.header and segment.holds == JOURNAL:
            self._journal = JournalDecoder(len(segment.header.checkpoints))
            return seek_keyframe(file, target, segment.start, segment.end, self._journal)
        return seek_step(file, target, segment.start, segment.end) if target > 1 else segment.start

    def _read(self, segment: Segment, file: TapFile, offset: int) -> tuple[Any, int]:
        """The line's step, if it holds one, and the offset of the next line."""
        header = segment.header if self._skims(segment) else None
        if header and (skimmed := skim_step(file, offset, len(header.checkpoints))):
            return skimmed
        line = file.line_at(offset)
        number = None if segment.holds == JOURNAL else step_number(line)
        if not line or line.isspace() or (number is not None and number < self._first):
            return None, offset + len(line)
        try:
            record = self._interpret(segment, offset, line)
        except WRONG_SHAPE as error:
            raise wrong_shape(locate(segment.path, offset), error) from None
        # An unfinished line is the last: what the server adds to it from now on is not a line of its own.
        return record, offset + len(line) if record or line.endswith(b"\n") else offset

    def _interpret(self, segment: Segment, offset: int, line: bytes) -> Record | RankDigest | None:
        fields = segment.foreign.skim(line) if segment.foreign and self._skim else parse_line(line)
        if fields is None:
            like_record = line.startswith((b'{"', b"\0")) or line.strip() == b"{" or b'"step"' in line
            # An unfinished last line is still being written, or was when the server died.
            before_restart = segment.end is not None and offset + len(line) > segment.end
            if like_record and (before_restart or not line.endswith(b"\n")):
                self.unfinished.add(segment.path)
            else:
                self._skip(segment, offset, damaged=like_record)
        elif fields.get("header"):
            if not self._is_next_segment(segment, fields):
                raise HiddenHeaderError(
                    f"{locate(segment.path, offset)}: another run starts here: put it in its own file"
                )
        elif "step" not in fields:
            self._skip(segment, offset, damaged=False)
        elif segment.foreign:
            return segment.foreign.decode(fields)
        elif "err" in fields:
            self._on_error(decode(ErrorRecord, fields))
        elif JOURNAL_LINE in fields:
            if (step := self._journal.decode(fields)) is None and fields["step"] >= self._first:
                self._skip(segment, offset, damaged=True)
            return step
        elif DIGEST in fields:
            return RankDigest.decode(fields)
        elif type(fields["step"]) is int and _STEP_KEYS.isdisjoint(fields):
            self._between_steps(segment, offset, fields)
        elif segment.header:
            return decode_step(fields, len(segment.header.checkpoints))
        return None

    def _between_steps(self, segment: Segment, offset: int, fields: dict[str, Any]) -> None:
        refuse_deep(fields)
        if self._on_between_steps is None:
            return
        if (record := decode_between_steps(fields)) is None:
            self._skip(segment, offset, damaged=False)
        else:
            self._on_between_steps(fields["step"], record)

    def _is_next_segment(self, segment: Segment, header: dict[str, Any]) -> bool:
        """Segments that were joined into one file read as one, unless they are also here on their own."""
        own = segment.header
        if own is None or (header.get("run"), header.get("rank")) != (own.run, own.rank):
            return False
        return all(header.get("segment") != getattr(each.header, "segment", None) for each in self._segments)

    def _skip(self, segment: Segment, offset: int, damaged: bool) -> None:
        if segment.path not in self.skipped:
            self.skipped[segment.path] = Skipped(line_number(segment.path, offset))
        self.skipped[segment.path].count += 1
        self.skipped[segment.path].damaged += damaged


def group_of(heads: dict[int, tuple[R | RankDigest, Place]]) -> StepGroup[R]:
    """Of one step's records, by rank."""
    records = {rank: record for rank, (record, _) in heads.items() if not isinstance(record, RankDigest)}
    digests = {rank: record for rank, (record, _) in heads.items() if isinstance(record, RankDigest)}
    return StepGroup(next(iter(heads.values()))[0].step, records, {rank: heads[rank][1] for rank in records}, digests)


def merge_ranks(streams: dict[int, RankStream[R]]) -> Iterator[StepGroup[R]]:
    """Every rank of a replica runs the same batches, so a step's number means the same on each."""
    iterators = {rank: stream.with_digests() for rank, stream in sorted(streams.items())}
    heads = {rank: next(iterator, None) for rank, iterator in iterators.items()}
    while waiting := {rank: head for rank, head in heads.items() if head}:
        step = min(record.step for record, _ in waiting.values())
        due = {rank: head for rank, head in waiting.items() if head[0].step == step}
        yield group_of(due)
        heads.update((rank, next(iterators[rank], None)) for rank in due)
