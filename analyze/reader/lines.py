"""Reads the lines of a tap file, plain or gzipped, within the limits that docs/files.md states."""

import io
import json
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from tapreport.analyze.result.errors import InputError, VanishedError
from tapreport.analyze.result.text_file import FREE_EXPANSION, MOST_EXPANSION, UTF16_BOMS, is_gzip, open_bytes
from tapreport.tap.format.records import LOST_MARK

from .archive import on_disk

LONGEST_STEP = 1 << 30
LONGEST_HEADER = 1 << 30  # in format 1, it has every live request's tokens
LONGEST_OTHER = 64 << 20
DEEPEST = 64
_CHUNK = 4 << 20

_UNREADABLE = {
    UTF16_BOMS: "is UTF-16: save it as UTF-8",
    (b"PK\x03\x04",): "is a zip archive: unpack it",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "is compressed, and not with gzip: unpack it",
}
# What a file with no record looks like at its start, and what to do about it.
_NEAR_MISSES = {
    rb"\x1f\x8b": "it is gzipped twice: unpack it",
    rb'\{".*\}\r\{"': "its lines end in a lone CR: convert them with `tr '\\r' '\\n'`",
    rb'\[\s*\{\s*"': "it is one JSON array: convert it with `jq -c '.[]'`",
    rb'\{\s*\n\s*"': "its records are spread over lines: join them with `jq -c .`",
    rb'\{"header"': "line 1 is a header that is cut short or damaged",
}


class NestingError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it nests deeper than the limit of {DEEPEST} levels")


class TapFile:
    """It is read as bytes, so that it can seek. Offsets are those of the unpacked text."""

    def __init__(self, path: Path, raw: "io.BufferedReader[Any]") -> None:
        self.path, self._raw = path, raw
        self.packed = is_gzip(raw)
        self._file = open_bytes(raw)
        self.seek, self.read, self.fileno = self._file.seek, self._file.read, raw.fileno

    def refuse_other_formats(self) -> None:
        self.seek(0)
        start = self.read(512)
        if start[257:262] == b"ustar":
            raise InputError(f"{self.path} is a tar archive: unpack it")
        for marks, cause in _UNREADABLE.items():
            if start.startswith(marks):
                raise InputError(f"{self.path} {cause}")

    def line_at(self, offset: int) -> bytes:
        """Empty at the end of the file."""
        self.seek(offset)
        parts, size = [], 0
        while True:
            parts.append(part := self._file.readline(_CHUNK))
            size += len(part)
            if self.packed and offset + size > FREE_EXPANSION + MOST_EXPANSION * self._raw.tell():
                cause = f"expands to over {MOST_EXPANSION} times its size: if it is a tap, unpack it with gunzip"
                raise InputError(f"{self.path} {cause}")
            if size > _CHUNK and size > (limit := _longest(parts[0])):
                raise InputError(f"{locate(self.path, offset)}: it is longer than the limit of {limit >> 20:,} MB")
            if len(part) < _CHUNK or part.endswith(b"\n"):
                return b"".join(parts)

    def next_line_start(self, offset: int) -> int:
        self.seek(offset)
        while part := self._file.readline(_CHUNK):
            offset += len(part)
            if part.endswith(b"\n"):
                break
        return offset


def _longest(start: bytes) -> int:
    start = start[:16].removeprefix(BOM_UTF8)
    if start.startswith((b'{"step"', b'{"abrupt_end"')):
        return LONGEST_STEP
    return LONGEST_HEADER if start.startswith(b'{"header"') else LONGEST_OTHER


@contextmanager
def open_file(path: Path, jumps: bool = False) -> Iterator[TapFile]:
    """`jumps` says that most of it will be passed over, so that reading ahead would be wasted."""
    try:
        with io.BufferedReader(io.FileIO(on_disk(path)), 1 << (13 if jumps else 18)) as raw:
            yield TapFile(path, raw)
    except FileNotFoundError:
        raise VanishedError(f"{path} was removed while it was being read: report on a copy of the folder") from None
    except EOFError:
        raise InputError(f"{path} is a gzip file that was cut short: copy it again") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def line_number(path: Path, offset: int) -> int:
    """Counted only when a message needs it, so that a reader can seek."""
    with open_file(path) as file:
        return 1 + sum(file.read(min(_CHUNK, offset - done)).count(b"\n") for done in range(0, offset, _CHUNK))


def locate(path: Path, offset: int) -> str:
    return f"{path}, line {line_number(path, offset)}"


def why_unusable(path: Path) -> str:
    """For a file in which no line is a record."""
    with open_file(path) as file:
        start = file.read(_CHUNK).removeprefix(BOM_UTF8).lstrip()
    if not start:
        is_mark = path.name.endswith(LOST_MARK)
        return f"{path} says that the recorder could not write to its disk" if is_mark else f"{path} is empty"
    causes = (cause for pattern, cause in _NEAR_MISSES.items() if re.match(pattern, start))
    other = f"it starts with {start[:40].splitlines()[0].decode(errors='replace')!r}"
    return f"{path} has no line that is a tap record: {next(causes, other)}"


def parse_line(line: bytes) -> dict[str, Any] | None:
    """The line's JSON object, or None if it holds anything else. Raises TooDeep."""
    line = line.removeprefix(BOM_UTF8)
    if not line[:64].lstrip().startswith((b"{", b"[[")):
        return None
    try:
        value = orjson.loads(line)
    except orjson.JSONDecodeError:
        value = _parse_loosely(line)
    return value if isinstance(value, dict) else None


def _parse_loosely(line: bytes) -> Any:
    """Python's `json` writes a bare NaN, which orjson rejects. What comes back is still fit for orjson to write."""
    try:
        value = json.loads(line.decode(), parse_int=lambda text: int(text) if _fits(text) else float(text))
        if b"\\ud" in line.lower():  # half of a surrogate pair
            value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except RecursionError:
        raise NestingError from None
    except ValueError:
        return None
    return value


def _fits(digits: str) -> bool:
    return len(digits) <= 20 and -(1 << 63) <= int(digits) < 1 << 64


def refuse_deep(value: Any) -> None:
    """For values that are passed on as they are."""
    level = [value]
    for _ in range(DEEPEST + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    raise NestingError
