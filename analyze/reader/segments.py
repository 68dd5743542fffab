"""Finds the segments in tap files: each starts at a header."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson

from tapreport.analyze.result.errors import WRONG_SHAPE, InputError, VanishedError, refuse_newer_format
from tapreport.tap.format.codec import decode
from tapreport.tap.format.digests import KEY as DIGEST
from tapreport.tap.format.records import FORMAT, STEPS, Header
from tapreport.tap.format.types import Int

from .foreign import Fields, ForeignFormat
from .lines import NestingError, locate, open_file, parse_line, refuse_deep
from .seek import find_headers

MOST_RANKS = 1 << 16
_SEGMENT = re.compile(rb',"segment":(\d{1,18}),"first_step":(\d{1,18}),(?:"removed":([][\d,]{2,400}),)?"live":\[')
_EDGE = 4096  # a header is looked for only this near the ends of a line


@dataclass
class Segment:
    """One rank's lines from one header to the next."""

    path: Path
    rank: int
    start: int
    end: int | None = None
    header: Header | None = None
    # In another recorder's format, these take the place of `header`.
    foreign: ForeignFormat | None = None
    foreign_header: Fields = field(default_factory=dict)  # empty if the file has none
    first_step: Any = None  # from `describe_first_step`

    @property
    def holds(self) -> str:
        return self.header.holds if self.header else STEPS


@dataclass
class FileSegments:
    segments: list[Segment] = field(default_factory=list)
    strays: int = 0  # lines before the first segment


def find_segments(files: list[Path], formats: Sequence[ForeignFormat], thorough: bool) -> dict[Path, FileSegments]:
    """Segments that still lie in separate files are as the recorder left them, so their first lines are enough."""
    found = {}
    for file in files:
        with suppress(VanishedError):
            found[file] = _search(file, formats, thorough, only_first=True)
    headers = {file: h for file, own in found.items() if own.segments and (h := own.segments[0].header)}
    segments = Counter((run, rank) for run, rank, _ in {(h.run, h.rank, h.segment) for h in headers.values()})
    for file in found:
        header = headers.get(file)
        if thorough or not header or segments[header.run, header.rank] == 1:
            with suppress(VanishedError):
                found[file] = _search(file, formats, thorough, only_first=False)
    return found


def first_segment(path: Path) -> Segment | None:
    """Of a file that the recorder is writing. None until its header is whole."""
    with open_file(path, jumps=True) as file:
        line = file.line_at(0)
    found = FileSegments()
    try:
        if line.endswith(b"\n"):
            _take_line(found, (), path, 0, line)
    except ValueError as error:
        raise InputError(f"{locate(path, 0)}: {error}") from None
    return next(iter(found.segments), None)


def _search(path: Path, formats: Sequence[ForeignFormat], thorough: bool, only_first: bool) -> FileSegments:
    found = FileSegments()
    with open_file(path, jumps=True) as file:
        file.refuse_other_formats()
        for offset, line in find_headers(file, thorough):
            try:
                _take_line(found, formats, path, offset, line)
            except ValueError as error:
                raise InputError(f"{locate(path, offset)}: {error}") from None
            if only_first:
                break
    return found


def _take_line(found: FileSegments, formats: Sequence[ForeignFormat], path: Path, offset: int, line: bytes) -> None:
    segments, end = found.segments, offset + len(line)
    wants_first_step = not segments or (segments[-1].foreign is not None and segments[-1].first_step is None)
    if not wants_first_step and b'"header"' not in line[:_EDGE] + line[-_EDGE:]:
        return
    if not segments and (header := _recorders_header(line)):
        segments.append(Segment(path, header.rank, end, header=header))
        return
    at, fields = _parse_end(line)
    foreign = next((each for each in formats if each.matches(fields)), None)
    if fields.get("header"):
        if segments:
            segments[-1].end = offset + at
        found.strays += bool(at and not segments)
        segments.append(_open_segment(path, fields, end, foreign))
    elif wants_first_step and "step" in fields and ("hash" in fields or DIGEST in fields):
        raise ValueError("a step comes before any header with a `format`, so it cannot be decoded")
    elif wants_first_step and foreign:
        if not segments:
            segments.append(Segment(path, foreign.rank_of(path, fields), offset, foreign=foreign))
        segments[-1].first_step = foreign.describe_first_step(fields)
    elif not segments:
        found.strays += bool(line.strip())


def _recorders_header(line: bytes) -> Header | None:
    """A rank's headers differ only from `segment` on, so the rest is decoded once. None: parse the line in full."""
    at = line.rfind(b',"segment":') if line.startswith(b'{"header":true,') and line.endswith(b"]}\n") else -1
    if at < 0 or not (numbers := _SEGMENT.match(line, at)) or not (common := _common_header(line[:at])):
        return None
    try:
        removed = decode(list[tuple[Int, Int]], orjson.loads(numbers[3] or b"[]"))
    except ValueError:
        return None
    return replace(common, segment=int(numbers[1]), first_step=int(numbers[2]), removed=removed)


@lru_cache(16)
def _common_header(start: bytes) -> Header | None:
    try:
        return _build_header(orjson.loads(start + b"}"))
    except WRONG_SHAPE:
        return None


def _parse_end(line: bytes) -> tuple[int, dict[str, Any]]:
    """A recorder that appends to its file after a restart puts its header after a line cut by a crash."""
    if (fields := parse_line(line)) is not None:
        return 0, fields
    at = max(0, line.rfind(b'{"header"'))
    return at, parse_line(line[at:]) or {}


def _open_segment(path: Path, fields: Fields, start: int, foreign: ForeignFormat | None) -> Segment:
    if foreign:
        refuse_deep(fields)
        return Segment(path, foreign.rank_of(path, fields), start, foreign=foreign, foreign_header=fields)
    refuse_newer_format(path, fields.get("format"))
    try:
        header = _build_header(fields)
    except (TypeError, ValueError) as error:
        raise ValueError(error if isinstance(error, NestingError) else f"the header is damaged: {error}") from None
    return Segment(path, header.rank, start, header=header)


def _build_header(fields: dict[str, Any]) -> Header:
    if fields.get("format") not in range(1, FORMAT + 1):
        raise ValueError("`format` is not a version number")
    refuse_deep(fields | {"live": [], "checkpoints": []})
    header = decode(Header, fields | {"live": []})
    if len({checkpoint.name for checkpoint in header.checkpoints}) < len(header.checkpoints):
        raise ValueError("two checkpoints have one name")
    sizes = header.sizes.tp, header.sizes.pp, header.sizes.dp
    if min(sizes) < 1 or not 0 <= header.rank < sizes[0] * sizes[1] * sizes[2] <= MOST_RANKS:
        raise ValueError("its rank and sizes do not fit together")
    return header
