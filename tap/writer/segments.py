"""Writes one rank's segments, evidence and dumps. It touches no other run's files."""

import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from tapreport.tap.format.records import EVIDENCE, JOURNAL, LOST_MARK, STEPS, ErrorRecord, Header, NewRequest
from tapreport.tap.settings import Settings

from .budget import Budget, Evidence, FullSegment, Signature
from .folder import DISK_FULL, file_name, files_of_run, numbered_files
from .segment_file import SegmentFile

_SEGMENT_BYTES = 64 << 20
_SEGMENTS = 8  # at least so many fit the budget, and the disk
_LEAST_ON_A_FULL_DISK = 1 << 16


class SegmentWriter:
    def __init__(self, path: Path, header: Header, max_bytes: int) -> None:
        self._path, self.budget = path, Budget(max_bytes)
        self.header = header  # of the next segment
        self._written_header = header
        self._segment_bytes = min(_SEGMENT_BYTES, max_bytes // _SEGMENTS)
        self._opened = self._number = 0  # within the run, and within the folder
        self._room = self._line_bytes = self._longest_line = self._journal_bytes = 0
        self._owed = 0  # bytes to write before a full disk may cost another old segment
        self._lost_mark: Path | None = None

    @property
    def current(self) -> Path:
        return self.budget.open.path if self.budget.open else self._path

    @property
    def has_segment(self) -> bool:
        """Whether the open segment can take the next line, if need be."""
        is_open = self.budget.open is not None and self.budget.open.is_open
        return is_open and self._written_header.holds == self.header.holds

    def needs_segment(self) -> bool:
        return self._line_bytes >= self._segment_bytes or self.header_is_stale or not self.has_segment

    @property
    def header_is_stale(self) -> bool:
        written = self._written_header
        return (written.removed, written.level, written.settings) != (
            self.budget.removed,
            self.header.level,
            self.header.settings,
        )

    def adopt(self) -> None:
        """Takes over the files of a writer that died. Its full segments can no longer be thinned."""
        files: list[SegmentFile] = []
        for path, header in files_of_run(self._path, self.header):
            file = SegmentFile(path, header.first_step if header else 0, size=path.stat().st_size)
            if header and header.holds == EVIDENCE:
                file.reveal()
                self.budget.evidence.append(Evidence(file, {("", path.name)}))
            elif header is None or file.is_hidden:
                file.delete()
            else:
                if files:
                    files[-1].last_step = file.first_step - 1
                files.append(file)
                self.budget.open, self.budget.removed, self._opened = file, header.removed, header.segment + 1
        self.budget.journals += files
        dumps = (path.stat() for path in self._path.glob(f"vec-rank{self.header.rank}-*.pt"))
        self.budget.dump_bytes = sum(dump.st_size for dump in dumps if dump.st_mtime >= self.header.started)

    def open_segment(self, first_step: int, live: list[NewRequest]) -> bool:
        """Returns whether a journal starts here. If this fails, the last segment stays open."""
        budget = self.budget
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        on_disk = max((shutil.disk_usage(self._path).free + budget.used) // _SEGMENTS, _LEAST_ON_A_FULL_DISK)
        self._segment_bytes = min(_SEGMENT_BYTES, budget.max_bytes // _SEGMENTS, on_disk)
        if budget.open:
            budget.open.last_step = first_step - 1
        # Room for the whole segment, so that its header can say which steps are gone.
        budget.make_room(self._segment_bytes + 3 * self._longest_line)
        place: dict[str, Any] = {"segment": self._opened, "first_step": first_step, "removed": budget.removed}
        header = replace(self.header, **place, live=live)
        file = SegmentFile(self._path, first_step)
        self._on_a_full_disk(lambda: self._create_next(file, header.encode()))
        last = budget.full[-1] if budget.full and budget.full[-1].file is budget.open else None
        continues = bool(last and last.journal and last.journal.is_open and self._journal_bytes < self._segment_bytes)
        self._close_segment()
        budget.open, self._written_header, self._line_bytes, self._room = file, header, 0, 0
        self._opened += 1
        if header.holds == JOURNAL:
            budget.journals.append(file)
            return True
        budget.full.append(FullSegment(file, self._open_journal(header, continues), continues))
        return not continues

    def write(self, line: bytes, journal_line: bytes | None = None) -> None:
        """`journal_line` stands for `line` once its segment is thinned, if the two differ."""
        self._write_both(len(line), lambda file: file.write(line), lambda file: file.write(journal_line or line))

    def write_error(self, record: ErrorRecord) -> None:
        """If not even this can be written, an empty file says so until it can."""
        try:
            self._write_both(len(record.err), *[lambda file: file.write_error(record)] * 2)
        except OSError:
            if self._lost_mark is None:
                (mark := self._path / f"tap-rank{self.header.rank}.{self.header.run}{LOST_MARK}").touch()
                self._lost_mark = mark
            raise

    def nothing_is_unsaid(self) -> None:
        if self._lost_mark:
            self._lost_mark.unlink(missing_ok=True)
            self._lost_mark = None

    def write_evidence(self, steps: range, data: bytes, signatures: set[Signature], live: list[NewRequest]) -> None:
        """Steps that follow the last evidence join its file, unless that is large or they bring a new fault."""
        budget, hidden = self.budget, self._written_header.holds == STEPS
        self._make_room(len(data))
        last = budget.evidence[-1] if budget.evidence else None
        follows = last is not None and last.file.is_open and last.file.last_step + 1 == steps.start
        is_alike = last is not None and signatures <= last.signatures and last.file.size < self.evidence_bytes
        if last and follows and (is_alike or not steps or last.file.first_step == steps.start):
            last.signatures |= signatures
        else:
            if last:
                last.file.close()
            name = file_name(self.header.rank, self._number, f"step{steps.start}", hidden)
            last = Evidence(SegmentFile(self._path / name, steps.start), signatures)
            header = replace(self._written_header, holds=EVIDENCE, first_step=steps.start, live=live).encode()
            self._make_room(len(header) + len(data))
            self._on_a_full_disk(lambda: last.file.create(header))
            budget.evidence.append(last)
        self._on_a_full_disk(lambda: last.file.write(data))
        last.file.last_step = steps.stop - 1
        budget.limit_evidence()

    @property
    def evidence_bytes(self) -> int:
        """How much one fault's evidence should take at most."""
        return min(_SEGMENT_BYTES, self.budget.max_bytes // 64)

    def write_dump(self, step: int, data: bytes) -> str:
        self.budget.check_dump_fits(len(data))
        self._make_room(len(data))
        stem = f"vec-rank{self.header.rank}-step{step}"
        file = SegmentFile(self._path / f"{stem}.pt", step)
        try:
            file.create(data)
        except FileExistsError:  # an earlier run's
            (file := SegmentFile(self._path / f"{stem}.{self.header.run}.pt", step)).create(data)
        file.close()
        self.budget.dump_bytes += len(data)
        return file.path.name

    def close(self) -> None:
        self._close_segment()
        for each in self.budget.evidence[-1:]:
            each.file.close()
        self.budget.delete_hidden()

    def _close_segment(self) -> None:
        for file in (self.budget.open, self.budget.full[-1].journal if self.budget.full else None):
            if file:
                file.close()

    def _open_journal(self, header: Header, continues: bool) -> SegmentFile | None:
        name = file_name(header.rank, self._number, JOURNAL, hidden=True)
        journal = SegmentFile(self._path / name, header.first_step)
        self._journal_bytes *= continues
        try:
            journal.create(b"" if continues else replace(header, holds=JOURNAL).encode())
        except OSError:
            return None
        return journal

    def _write_both(self, size: int, full: Callable[[SegmentFile], None], thin: Callable[[SegmentFile], None]) -> None:
        if (file := self.budget.open) is None:
            raise OSError("no tap file is open")
        self._longest_line = max(self._longest_line, size)
        self._make_room(2 * size)
        self._on_a_full_disk(lambda: full(file))
        self._line_bytes, self._owed = self._line_bytes + size, self._owed - size
        segment = self.budget.full[-1] if self.budget.full else None
        if segment and segment.file is file and (journal := segment.journal):
            before = journal.size
            try:
                self._on_a_full_disk(lambda: thin(journal))
                self._journal_bytes += journal.size - before
            except OSError:  # the segment will be deleted in place of being thinned
                journal.delete()
                segment.journal = None

    def _make_room(self, size: int) -> None:
        """`_room` is a lower bound, so that the files are seldom added up."""
        if self._room < size:
            self._room = self.budget.make_room(size)
        self._room -= size

    def _on_a_full_disk(self, write: Callable[[], None]) -> None:
        """Old steps make room for new ones, but not for whoever else is filling the disk."""
        try:
            write()
        except OSError as error:
            before = self.budget.used
            if error.errno not in DISK_FULL or self._owed > 0 or not self.budget.give_up_oldest():
                raise
            self._owed = (before - self.budget.used) // 2
            write()

    def _create_next(self, file: SegmentFile, header: bytes) -> None:
        for number in count(max((number + 1 for number, _ in numbered_files(self._path, self.header.rank)), default=0)):
            file.path = self._path / file_name(self.header.rank, number)
            with suppress(FileExistsError):
                file.create(header, lock=True)
                self._number = number
                return


def write_refusal(settings: Settings, header: Header, reason: str) -> None:
    """A tap with no steps, which makes the report say why nothing was recorded."""
    segments = SegmentWriter(settings.folder, replace(header, checkpoints=[]), settings.max_bytes)
    with suppress(OSError):
        segments.open_segment(1, [])
        segments.write(ErrorRecord(reason, "every step", 1, sys.maxsize).encode())
    segments.close()
