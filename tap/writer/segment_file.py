"""A file of whole lines, which only grows."""

import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tapreport.tap.format.records import ErrorRecord
from tapreport.tap.messages.errors import merged


@dataclass(eq=False)
class SegmentFile:
    """While its name starts with a dot, readers pass it over."""

    path: Path
    first_step: int
    last_step: int = 0
    size: int = 0
    _fd: int | None = field(default=None, init=False)
    _last_error: ErrorRecord | None = field(default=None, init=False)  # if it is the last line

    def create(self, header: bytes, lock: bool = False) -> None:
        """The lock tells `tapreport set` that a writer is alive."""
        self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            if lock:
                with suppress(OSError):
                    fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.write(header)
        except OSError:
            self.delete()
            raise

    @property
    def is_open(self) -> bool:
        """False also if someone has deleted it."""
        return self._fd is not None and os.fstat(self._fd).st_nlink > 0

    @property
    def is_hidden(self) -> bool:
        return self.path.name.startswith(".")

    def write(self, line: bytes) -> None:
        """Writes the whole line or none of it."""
        if self._fd is None:
            raise OSError("no tap file is open")
        try:
            done = 0
            while done < len(line):
                done += os.pwrite(self._fd, line[done:], self.size + done)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._fd, self.size)
            raise
        self.size += len(line)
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

    def append_file(self, other: "SegmentFile") -> None:
        """For two closed files. The other is deleted, whether or not that works."""
        try:
            self._fd = os.open(self.path, os.O_WRONLY)
            self.write(other.path.read_bytes())
            self.last_step = other.last_step
        finally:
            self.close()
            other.delete()

    def reveal(self) -> None:
        self.path = self.path.rename(self.path.with_name(self.path.name.removeprefix(".")))

    def close(self) -> None:
        fd, self._fd, self._last_error = self._fd, None, None
        if fd is not None:
            os.close(fd)

    def delete(self) -> None:
        self.close()
        with suppress(OSError):
            self.path.unlink()

    def _replace_last(self, old: bytes, new: bytes) -> None:
        assert self._fd is not None
        start = self.size - len(old)
        if os.pwrite(self._fd, new, start) < len(new):
            os.pwrite(self._fd, old, start)
            os.ftruncate(self._fd, self.size)
            raise OSError("the disk has no room for a longer count")
        self.size = start + len(new)
