"""One rank's files in the tap folder: its segments and dumps, within the disk budget.

No file is ever renamed, reopened or overwritten, so a restart or a second server cannot harm a run.
"""

import errno
import os
import re
import sys
import tempfile
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from tapreport.tap.format.records import ErrorRecord, Header, NewRequest
from tapreport.tap.messages.errors import merged
from tapreport.tap.settings import SettingError, Settings

_SEGMENT_BYTES = 64 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT)


def prepare_folder(path: Path) -> Path:
    """Makes the folder, private because a tap holds prompts, and proves that it can be written."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path):
            return path.resolve()
    except OSError as error:
        if error.errno in _FULL:  # not the user's mistake, and a restarted server must come up
            return path.resolve()
        raise SettingError(f"VLLM_TAP_DIR={str(path)!r} is not a folder that can be written: {error}") from None


@dataclass
class _Segment:
    path: Path
    first_step: int
    last_step: int = 0  # known once the next is opened
    size: int = 0
    kept: bool = False


class SegmentWriter:
    def __init__(self, path: Path, header: Header, max_bytes: int) -> None:
        self._path, self._header, self._max_bytes = path, header, max_bytes
        self._segment_bytes = min(_SEGMENT_BYTES, max_bytes // 8)
        self._segments: deque[_Segment] = deque()
        self._opened = 0
        self._file: int | None = None
        self._step_bytes = 0  # in the open segment
        self._dump_bytes = 0
        self._last_error: ErrorRecord | None = None  # if it is the last line
        self._has_fault = self._keep_next = False
        self._removed: list[tuple[int, int]] = []  # the steps that the budget took
        self._longest_line = 0
        self._header_is_stale = False  # it does not list all of those

    @property
    def current(self) -> Path:
        return self._segments[-1].path if self._segments else self._path

    def start(self) -> OSError | None:
        """Opens the first segment, or returns what prevents it. Each step then tries again."""
        try:
            self.open_segment(1, [])
        except OSError as error:
            return error
        return None

    def needs_segment(self) -> bool:
        if self._file is None or os.fstat(self._file).st_nlink == 0:  # the second: someone deleted it
            return True
        return self._step_bytes >= self._segment_bytes or self._header_is_stale

    def open_segment(self, first_step: int, live: list[NewRequest]) -> None:
        self.close()
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._segments:
            self._segments[-1].last_step = first_step - 1
        # Room for the whole segment, so that its header can say which steps are gone.
        self._make_room(self._segment_bytes + 2 * self._longest_line)
        place: dict[str, Any] = {"segment": self._opened, "first_step": first_step}
        line = replace(self._header, **place, live=live, removed=self._removed).encode()
        self._header_is_stale = False
        self._file, path = self._create_next()
        self._segments.append(_Segment(path, first_step, kept=self._keep_next))
        try:
            self.write(line)
        except OSError:
            self.close()
            self._segments.pop().path.unlink(missing_ok=True)
            raise
        self._opened += 1
        self._step_bytes, self._keep_next = 0, False

    def write(self, line: bytes) -> None:
        """Writes the whole line or none of it."""
        if self._file is None:
            raise OSError("no tap file is open")
        segment = self._segments[-1]
        self._longest_line = max(self._longest_line, len(line))
        self._make_room(len(line))
        try:
            done = 0
            while done < len(line):
                done += os.pwrite(self._file, line[done:], segment.size + done)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._file, segment.size)
            raise
        segment.size += len(line)
        self._step_bytes += len(line)
        self._last_error = None

    def write_error(self, record: ErrorRecord) -> None:
        """An error that repeats the last line is counted in that line, for which even a full disk has room."""
        last = self._last_error
        if last is not None and (last.lost, last.err) == (record.lost, record.err) and last.step <= record.step:
            record = merged(last, record)
            self._replace_last(last.encode(), record.encode())  # its numbers only grow
        else:
            self.write(record.encode())
        self._last_error = record

    def mark_fault(self) -> None:
        """The segment with the first fault outlives the budget, and so does its neighbour on the nearer side."""
        if self._has_fault or not self._segments:
            return
        self._has_fault = self._segments[-1].kept = True
        if self._step_bytes >= self._segment_bytes // 2:
            self._keep_next = True
        elif len(self._segments) > 1:
            self._segments[-2].kept = True

    def check_dump_fits(self, size: int) -> None:
        if self._dump_bytes + size > self._max_bytes // 2:
            raise OSError("dumps have used their half of VLLM_TAP_MAX_MB")

    def write_dump(self, step: int, data: memoryview) -> str:
        self.check_dump_fits(len(data))
        self._make_room(len(data))
        stem = f"vec-rank{self._header.rank}-step{step}"
        try:
            file = (path := self._path / f"{stem}.pt").open("xb")
        except FileExistsError:  # an earlier run's
            file = (path := self._path / f"{stem}.{self._header.run}.pt").open("xb")
        try:
            with file:
                file.write(data)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._dump_bytes += len(data)
        return path.name

    def close(self) -> None:
        file, self._file, self._last_error = self._file, None, None
        if file is not None:
            os.close(file)

    def _replace_last(self, old: bytes, new: bytes) -> None:
        assert self._file is not None
        segment = self._segments[-1]
        start = segment.size - len(old)
        if os.pwrite(self._file, new, start) < len(new):
            os.pwrite(self._file, old, start)
            os.ftruncate(self._file, segment.size)
            raise OSError("the disk has no room for a longer count")
        segment.size = start + len(new)

    def _create_next(self) -> tuple[int, Path]:
        stem = f"tap-rank{self._header.rank}"
        names = (re.fullmatch(rf"{stem}(?:\.(\d+))?\.jsonl(?:\.gz)?", path.name) for path in self._path.iterdir())
        for number in count(max((int(name[1] or 0) + 1 for name in names if name), default=0)):
            path = self._path / (f"{stem}.{number:05d}.jsonl" if number else f"{stem}.jsonl")
            with suppress(FileExistsError):
                return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), path
        raise AssertionError("count() does not end")

    def _make_room(self, size: int) -> None:
        excess = self._dump_bytes + sum(segment.size for segment in self._segments) + size - self._max_bytes
        for segment in list(self._segments)[:-1] if excess > 0 else ():
            if excess > 0 and not segment.kept:
                segment.path.unlink(missing_ok=True)
                self._segments.remove(segment)
                excess -= segment.size
                self._note_removed(segment.first_step, segment.last_step)

    def _note_removed(self, first: int, last: int) -> None:
        if self._removed and self._removed[-1][1] + 1 == first:
            first = self._removed.pop()[0]
        self._removed.append((first, last))
        self._header_is_stale = True


def write_refusal(settings: Settings, header: Header, reason: str) -> None:
    """A tap with no steps, which makes the report say why nothing was recorded."""
    segments = SegmentWriter(settings.folder, replace(header, checkpoints=[]), settings.max_bytes)
    with suppress(OSError):
        segments.open_segment(1, [])
        segments.write(ErrorRecord(reason, "every step", 1, sys.maxsize).encode())
    segments.close()
