"""Reads the lines of a tap file, plain or gzipped."""

import gzip
import json
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from .errors import InputError

LONGEST_LINE = 1 << 30


def read_lines(path: Path, start: int = 0, end: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Each line from byte `start` to byte `end`, with its offset."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb", buffering=1 << 18) as file:
            file.seek(start)
            while (end is None or start < end) and (line := file.readline(LONGEST_LINE)):
                if len(line) == LONGEST_LINE:
                    raise InputError(f"{path} has a line of over {LONGEST_LINE >> 20} MB")
                yield start, line
                start += len(line)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def parse_line(line: bytes) -> dict[str, Any] | None:
    """The line's JSON object, or None if it holds anything else."""
    line = line.removeprefix(BOM_UTF8)
    try:
        value = orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            value = json.loads(line.decode())  # glm53 writes a bare NaN, which orjson rejects
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict) else None
