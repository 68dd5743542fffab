"""Reads JSON and JSON Lines as people bring them: gzipped, with a BOM, in UTF-16, with any line ending."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from ..errors import InputError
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
    where = file.place.shown
    text = "".join(_text(file, LARGEST_JSON, LARGEST_JSON))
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
    number, rest = 1, ""
    for block in _text(file, None, LARGEST_UNZIPPED):
        text = rest + block
        end = text.rfind("\n") + 1
        if (text.find("\n") if end else len(text)) > LONGEST_LINE:
            raise InputError(f"{file.place.shown}, line {number}: longer than {LONGEST_LINE >> 20} MB")
        start = 0
        for line in re.finditer(r"\S.*", text[:end]):
            number += text.count("\n", start, line.start())
            start = line.start()
            yield number, line[0]
        number += text.count("\n", start, end)
        rest = text[end:]
    if rest.strip():
        yield number, rest.strip()


def _text(file: File, largest: int | None, largest_unzipped: int) -> Iterator[str]:
    if file.head(2) == b"\x1f\x8b":
        size, limit = 0, min(largest_unzipped, max(4 * _BLOCK, MOST_EXPANSION * file.size))
        for block in _unzipped(file):  # measured first, so that the refusal is quick
            if (size := size + len(block)) > limit:
                limits = f"{largest_unzipped >> 20} MB, or {MOST_EXPANSION} times its size"
                raise InputError(f"{file.place.shown} unzips to more than the limit of {limits}")
        blocks = _unzipped(file)
    elif largest and file.size > largest:
        raise InputError(f"{file.place.shown} is larger than {largest >> 20} MB")
    else:
        blocks = (file.read(start, min(_BLOCK, file.size - start)) for start in range(0, file.size, _BLOCK))
    decoder = None
    for block in blocks:
        if decoder is None:
            encoding = "utf-16" if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
        yield decoder.decode(block)


def _unzipped(file: File) -> Iterator[bytes]:
    """A stream that is cut short gives what it has, like a plain file that is."""
    try:
        with gzip.GzipFile(fileobj=io.BufferedReader(Window(file), _BLOCK)) as stream:
            while block := stream.read1(_BLOCK):
                yield block
    except EOFError:
        return
    except (OSError, zlib.error) as error:
        raise InputError(f"cannot unzip {file.place.shown}: {error}") from None
