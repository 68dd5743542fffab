"""Opens a file that may be gzipped. Its content decides, as browsers unpack a download and keep its name."""

import gzip
import io
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from typing import Any

UTF16_BOMS = (BOM_UTF16_LE, BOM_UTF16_BE)
FREE_EXPANSION = 4 << 20  # a small file may compress as well as it likes
MOST_EXPANSION = 100


def is_gzip(raw: "io.BufferedReader[Any]") -> bool:
    return raw.peek(2).startswith(b"\x1f\x8b")


def open_bytes(raw: "io.BufferedReader[Any]") -> io.BufferedIOBase:
    """It can seek. Reading a gzip file that was cut short raises EOFError."""
    return gzip.GzipFile(fileobj=raw) if is_gzip(raw) else raw


def open_text(raw: "io.BufferedReader[Any]") -> io.TextIOWrapper:
    """UTF-8, or UTF-16 with a BOM, with any line ending. A gzip file that was cut short gives what it has."""
    data = io.BufferedReader(_UpToTheCut(open_bytes(raw)), 1 << 20)
    return io.TextIOWrapper(data, "utf-16" if data.peek(2).startswith(UTF16_BOMS) else "utf-8-sig", "replace")


class _UpToTheCut(io.RawIOBase):
    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto1(buffer)
        except EOFError:
            return 0
