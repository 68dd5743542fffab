"""A range of a file as a stream, for the standard library's zip and gzip readers."""

import io
from typing import Any

from tapreport.analyze.weights.files import File

# A zip reader makes many small reads at both ends, and each would be a request to a server.
_END = 1 << 13


class Window(io.RawIOBase):
    def __init__(self, file: File, start: int = 0, length: int | None = None) -> None:
        self.file, self.start = file, start
        self.length = file.size - start if length is None else length
        self._at = 0
        self._ends: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self.length)[whence]
        if at < 0:
            raise OSError("an offset points before the start")
        self._at = at
        return at

    def read(self, size: int | None = -1) -> bytes:
        data = self.at(self._at, self.length if size is None or size < 0 else size)
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def at(self, start: int, size: int) -> bytes:
        """Up to `size` bytes. Threads may share this, as it moves nothing."""
        size = min(size, self.length - start)
        if size <= 0 or start < 0:
            return b""
        for edge in (0, max(0, self.length - _END)):
            if edge <= start and start + size <= edge + _END:
                if edge not in self._ends:
                    self._ends[edge] = self.file.read(self.start + edge, min(_END, self.length))
                return self._ends[edge][start - edge : start - edge + size]
        return self.file.read(self.start + start, size)
