"""Reads JSON and JSON Lines as people bring them: gzipped, with a BOM, in UTF-16, with any line ending."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.text_file import FREE_EXPANSION, is_gzip, open_text

from .files import File
from .formats.window import Window

LONGEST_LINE = 16 << 20
LARGEST_JSON = 100 << 20
LARGEST_UNZIPPED = 1 << 30
MOST_EXPANSION = 500
DEEPEST = 64
_BLOCK = 1 << 20


class TooDeepError(InputError):
    def __init__(self, where: str) -> None:
        super().__init__(f"{where} is nested more than {DEEPEST} deep")


def parse_json(text: str, where: str) -> Any:
    """Accepts NaN and Infinity, as Python writes them. Raises ValueError for what is not JSON."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeepError(where) from None
    if text.count("[") + text.count("{") > DEEPEST:
        level = [value]
        for _ in range(DEEPEST):
            inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, _NESTED))
            level = [child for children in inner for child in children if isinstance(child, _NESTED)]
        if level:
            raise TooDeepError(where)
    return value


_NESTED = (dict, list)


def read_object(file: File) -> dict[str, Any]:
    where = file.location.shown
    with _opened(file, LARGEST_JSON, LARGEST_JSON) as opened:
        text = opened.read()
    try:
        value = parse_json(text, where)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the file is cut short" if cut else f"not JSON ({error.msg}, column {error.colno})"
        raise InputError(f"{where}, line {error.lineno}: {cause}") from None
    except ValueError:
        raise InputError(f"{where} holds a number of thousands of digits") from None
    if not isinstance(value, dict):
        raise InputError(f"{where} must hold a JSON object")
    return value


def read_lines(file: File) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    with _opened(file, None, LARGEST_UNZIPPED) as text:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE and not line.endswith("\n"):
                raise InputError(f"{file.location.shown}, line {number}: longer than {LONGEST_LINE >> 20} MB")
            if line := line.strip():
                yield number, line


def first_line(file: File) -> str:
    return next(read_lines(file), (0, ""))[1]


@contextmanager
def _opened(file: File, largest: int | None, largest_unzipped: int) -> Iterator[io.TextIOWrapper]:
    def raw() -> "io.BufferedReader[Any]":
        return io.BufferedReader(Window(file), _BLOCK)

    where = file.location.shown
    try:
        if is_gzip(raw()):
            size, limit = 0, min(largest_unzipped, max(FREE_EXPANSION, MOST_EXPANSION * file.size))
            with open_text(raw()) as text:  # measured first, so that the refusal is quick
                while size <= limit and (block := bytes(text.buffer.read(_BLOCK))):
                    size += len(block)
            if size > limit:
                limits = f"{largest_unzipped >> 20} MB, or {MOST_EXPANSION} times its size"
                raise InputError(f"{where} unzips to more than the limit of {limits}")
        elif largest and file.size > largest:
            raise InputError(f"{where} is larger than {largest >> 20} MB")
        with open_text(raw()) as text:
            yield text
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"cannot unzip {where}: {error}") from None
