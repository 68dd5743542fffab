"""The file through which `tapreport set` reaches running servers: a line for each change, and one for each answer."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from .settings import SettingsChange

NAME = "settings.jsonl"
_MOST_BYTES = 1 << 20  # in one look


@dataclass(frozen=True)
class Answer:
    """A rank has taken a change."""

    applied: str  # its id
    run: str
    rank: int
    level: str
    flushed: int = 0  # steps


class ControlFile:
    def __init__(self, folder: Path, offset: int | None = None) -> None:
        """By default, what the file holds already is passed over: it was meant for earlier runs."""
        self.path = folder / NAME
        self.offset = self._size() if offset is None else offset

    def append(self, record: SettingsChange | Answer) -> None:
        """The server must be able to answer in a file that root has made."""
        fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            with suppress(OSError):
                os.fchown(fd, (folder := self.path.parent.stat()).st_uid, folder.st_gid)
            os.write(fd, msgspec.json.encode(record) + b"\n")
        finally:
            os.close(fd)

    def read(self) -> list[SettingsChange | Answer]:
        """The whole lines that are new. Those that are neither are passed over."""
        if (size := self._size()) == self.offset:
            return []
        self.offset = self.offset if size > self.offset else 0  # someone has deleted it
        data, records = b"", list[SettingsChange | Answer]()
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(_MOST_BYTES)
        end = data.rfind(b"\n") + 1 or len(data) // _MOST_BYTES * _MOST_BYTES
        self.offset += end
        for line in data[:end].splitlines():
            with suppress(msgspec.DecodeError, UnicodeError):
                fields = msgspec.json.decode(line, type=dict)
                kind: Any = Answer if "applied" in fields else SettingsChange
                records.append(msgspec.convert(fields, kind))
        return records

    def _size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0
