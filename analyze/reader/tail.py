"""Follows one rank's files as they are written, rolled, thinned and deleted."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from tapreport.analyze.result.errors import InputError, VanishedError
from tapreport.tap.format.digests import RankDigest
from tapreport.tap.format.records import JOURNAL, OFF, ErrorRecord, Header, Step
from tapreport.tap.format.step_range import StepRange

from .catalog import Catalog
from .lines import TapFile, open_file
from .segments import Segment
from .stream import BetweenSteps, Place, RankStream

_MOST_REMEMBERED = 4096  # segments whose steps can be read again
_BLOCK = 1 << 16

Head = tuple[Step | RankDigest, Place]


class RankTail(RankStream[Step]):
    """It holds its file open, and so reads on when that is thinned or deleted."""

    def __init__(
        self,
        catalog: Catalog,
        first: int,
        on_error: Callable[[ErrorRecord], None],
        on_between_steps: Callable[[int, BetweenSteps], None],
        on_damage: Callable[[str], None],
    ) -> None:
        """It reads from step `first`."""

        def unless_repeated(step: int, record: BetweenSteps) -> None:
            if step >= self.last:
                on_between_steps(step, record)

        super().__init__([], StepRange(first if first > 1 else None), on_error, unless_repeated)
        self._catalog, self._on_damage = catalog, on_damage
        self.available: list[Segment] = []  # the rank's segments, which its owner keeps up to date
        self._opened: dict[int, Segment] = {}  # by the index that places have
        self._index = -1
        self._files = ExitStack()
        self._file: TapFile | None = None
        self._offset = self._end = 0  # of the next line, and of the last whole line's end
        self._gap_seen = -1  # the scan in which the next segment was not there
        self._number = -1  # the highest of the segments that it has opened
        self.last = first - 1  # the last step that it gave
        self.resumed_at = 0  # the first step after the last stretch in which the rank was asked not to record

    @property
    def is_off(self) -> bool:
        return self._index >= 0 and _header(self._opened[self._index]).level == OFF

    def next_step(self) -> Head | None:
        """None if there is none yet."""
        while self._offset < self._end or self._has_grown() or self._move_on():
            if self._offset < self._end and (head := self._read_line()):
                return head
        return None

    def reread(self, place: Place) -> Step:
        if (segment := self._opened.get(place[0])) is None or not self._catalog.has(segment):
            raise VanishedError("an earlier step is no longer on disk")
        return RankStream[Step]([segment], StepRange()).reread((0, place[1]))

    def close(self) -> None:
        self._files.close()

    def _read_line(self) -> Head | None:
        assert self._file
        offset = self._offset
        try:
            record, self._offset = self._read(self._opened[self._index], self._file, offset)
        except InputError as error:
            record, self._offset = None, offset
            self._on_damage(str(error))
        if self._offset == offset:
            self._offset = max(self._file.next_line_start(offset), offset + 1)
        if record is None or record.step <= self.last:  # a thinned segment repeats steps
            return None
        self.last = record.step
        return record, (self._index, offset)

    def _skip(self, segment: Segment, offset: int, damaged: bool) -> None:
        if damaged:
            self._on_damage(f"{segment.path} has a damaged line")

    def _has_grown(self) -> bool:
        if self._file is None:
            return False
        segment = self._opened[self._index]
        self._skim = self._catalog.has(segment)  # a skimmed step gets its sketches by the file's name
        with suppress(OSError, VanishedError):
            if self._skim and segment.path.stat().st_ino != os.fstat(self._file.fileno()).st_ino:
                self._reopen_copy(segment)
        self._end = _end_of_whole_lines(self._file, self._offset)
        return self._offset < self._end

    def _reopen_copy(self, segment: Segment) -> None:
        """rsync replaces a file with a longer copy."""
        self._catalog.look_again()
        self._catalog.refresh()
        if self._catalog.has(segment):
            self._open_file(segment)

    def _move_on(self) -> bool:
        """The open segment is whole, since the next was seen before it was last found not to have grown."""
        if (segment := self._following()) is None:
            return False
        was_off = self.is_off
        try:
            file = self._open_file(segment)
        except VanishedError:
            self._catalog.look_again()
            return False
        if self.last > 0 and segment.holds == JOURNAL and _header(segment).first_step <= self.last:
            self._first = self.last + 1
        self._index += 1
        self._opened[self._index], self._segments = segment, [segment]
        self._opened.pop(self._index - _MOST_REMEMBERED, None)
        self._number, self._gap_seen = max(self._number, _header(segment).segment), -1
        self.resumed_at = _header(segment).first_step if was_off else self.resumed_at
        self._offset = self._end = self._start_of(replace(segment, end=_end_of_whole_lines(file, segment.start)), file)
        return True

    def _open_file(self, segment: Segment) -> TapFile:
        files = ExitStack()
        file = files.enter_context(open_file(segment.path, jumps=True))
        self._files.close()
        self._files, self._file = files, file
        return file

    def _following(self) -> Segment | None:
        def order(segment: Segment) -> tuple[int, bool]:
            return _header(segment).segment, segment.holds == JOURNAL

        later = sorted((each for each in self.available if order(each)[0] > self._number), key=order)
        begun = [each for each in self.available if _header(each).first_step <= self.last + 1]
        if self._index < 0:
            return (
                next(iter(later), None) if self.last <= 0 or not begun else max(begun, key=lambda each: order(each)[0])
            )
        if not later or order(later[0])[0] == self._number + 1:
            return next(iter(later), None)
        if self._gap_seen in (-1, self._catalog.scans):  # a scan can miss a file that is created or renamed meanwhile
            self._gap_seen = self._catalog.scans
            self._catalog.look_again()
            return None
        # The segments between were deleted, or thinned to the end of an earlier one's journal.
        journal = max((each for each in begun if each.holds == JOURNAL), key=order, default=None)
        has_more = _header(later[0]).first_step > self.last + 1
        return journal if journal and has_more and journal.path != self._opened[self._index].path else later[0]


def _header(segment: Segment) -> Header:
    assert segment.header
    return segment.header


def _end_of_whole_lines(file: TapFile, start: int) -> int:
    end = file.seek(0, os.SEEK_END)  # which also drops what it had read ahead
    while end > start:
        block = os.pread(file.fileno(), min(end - start, _BLOCK), max(start, end - _BLOCK))
        end = max(start, end - _BLOCK)
        if (at := block.rfind(b"\n")) >= 0:
            return end + at + 1
    return start
