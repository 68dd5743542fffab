"""Finds a tap that is in a tar or zip file. Its members have paths like `tap.zip/vllm-tap/tap-rank0.jsonl`."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tapreport.analyze.result.text_file import open_bytes

if TYPE_CHECKING:
    from .unpack import Unpacked, Wanted

_UNPACKED: dict[object, "Unpacked"] = {}


def containing_archive(path: Path) -> Path | None:
    """The path itself, or the part of it that is an archive."""
    with suppress(OSError, ValueError):
        if (file := next((each for each in (path, *path.parents) if each.exists()), None)) and _kind(file):
            return file
    return None


def members(archive: Path, wanted: "Wanted") -> dict[Path, Path]:
    """The wanted files, and where each is on disk until the command ends."""
    from .unpack import unpack  # its libraries take longer to import than a short tap takes to read

    status = archive.stat()
    if (key := (archive, wanted, status.st_ino, status.st_size, status.st_mtime_ns)) not in _UNPACKED:
        _UNPACKED[key] = unpack(archive, _kind(archive) == "zip", wanted)
    return _UNPACKED[key].files


def on_disk(path: Path) -> Path:
    """Where a file can be opened: at its own path, unless it was unpacked."""
    return next((each.files[path] for each in reversed(_UNPACKED.values()) if path in each.files), path)


def _kind(path: Path) -> str | None:
    """By its content, as a download may have any name."""
    if not path.is_file():
        return None
    with path.open("rb") as raw, suppress(EOFError, zlib.error):
        if raw.peek(4).startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return "zip"
        return "tar" if open_bytes(raw).read(263)[257:] in (b"ustar\0", b"ustar ") else None
    return None
