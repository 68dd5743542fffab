"""Cuts tap files at their headers."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson

from ..tap.record import FORMAT, Header
from ..tap.shapes import build
from .errors import WRONG_SHAPE, InputError, Vanished, refuse_newer_format
from .lines import TooDeep, locate, open_file, parse_line, refuse_deep
from .seeking import survey

MOST_RANKS = 1 << 16
_SEGMENT = re.compile(rb',"segment":(\d{1,18}),"first_step":(\d{1,18}),"live":\[')
_EDGE = 4096  # a header is looked for only this near the ends of a line


@dataclass(frozen=True)
class Opening:
    """A glm53 piece's first step, which is all that tells its run from another."""

    step: str
    time: float
    reqs: frozenset[str]


@dataclass
class Piece:
    """The lines from one header to the next: a segment, or one rank's part of a glm53 run."""

    path: Path
    rank: int
    header: Header | dict[str, Any]  # a dict in glm53, empty if the file has none
    start: int
    end: int | None = None
    opening: Opening | None = None


@dataclass
class Cut:
    pieces: list[Piece] = field(default_factory=list)
    strays: int = 0  # lines before the first piece


def cut_files(files: list[Path], thorough: bool) -> dict[Path, Cut]:
    """Segments that still lie in separate files are as the recorder left them, so their first lines say it all."""
    cuts = {}
    for file in files:
        with suppress(Vanished):
            cuts[file] = _cut(file, thorough, only_first=True)
    headers = {file: h for file, cut in cuts.items() if cut.pieces and isinstance(h := cut.pieces[0].header, Header)}
    segments = Counter((run, rank) for run, rank, _ in {(h.run, h.rank, h.segment) for h in headers.values()})
    for file in cuts:
        header = headers.get(file)
        if thorough or not header or segments[header.run, header.rank] == 1:
            with suppress(Vanished):
                cuts[file] = _cut(file, thorough, only_first=False)
    return cuts


def _cut(path: Path, thorough: bool, only_first: bool) -> Cut:
    cut = Cut()
    with open_file(path, jumps=True) as file:
        file.refuse_other_formats()
        for offset, line in survey(file, thorough):
            try:
                _take_line(cut, path, offset, line)
            except ValueError as error:
                raise InputError(f"{locate(path, offset)}: {error}") from None
            if only_first:
                break
    return cut


def _take_line(cut: Cut, path: Path, offset: int, line: bytes) -> None:
    pieces = cut.pieces
    wants_opening = not pieces or (isinstance(pieces[-1].header, dict) and pieces[-1].opening is None)
    if not wants_opening and b'"header"' not in line[:_EDGE] + line[-_EDGE:]:
        return
    if not pieces and (header := _recorders_header(line)):
        pieces.append(Piece(path, header.rank, header, offset + len(line)))
        return
    at, fields = _parse_end(line)
    if fields.get("header"):
        if pieces:
            pieces[-1].end = offset + at
        cut.strays += bool(at and not pieces)
        pieces.append(_open_piece(path, fields, offset + len(line)))
    elif wants_opening and "step" in fields and "hash" in fields:
        raise ValueError("a step comes before any header with a `format`, so it cannot be decoded")
    elif wants_opening and "step" in fields and "rows" in fields:
        if not pieces:
            pieces.append(Piece(path, _glm53_rank(path, fields), {}, offset))
        pieces[-1].opening = _opening(fields)
    elif not pieces:
        cut.strays += bool(line.strip())


def _recorders_header(line: bytes) -> Header | None:
    """A rank's headers differ only from `segment` on, so the rest is decoded once. None: parse the line in full."""
    at = line.rfind(b',"segment":') if line.startswith(b'{"header":true,') and line.endswith(b"]}\n") else -1
    if at < 0 or not (numbers := _SEGMENT.match(line, at)) or not (common := _common_header(line[:at])):
        return None
    return replace(common, segment=int(numbers[1]), first_step=int(numbers[2]))


@lru_cache(16)
def _common_header(start: bytes) -> Header | None:
    try:
        return _build_header(orjson.loads(start + b"}"))
    except WRONG_SHAPE:
        return None


def _parse_end(line: bytes) -> tuple[int, dict[str, Any]]:
    """A glm53 restart appends its header to whatever a crash left of the last line."""
    if (fields := parse_line(line)) is not None:
        return 0, fields
    at = max(0, line.rfind(b'{"header"'))
    return at, parse_line(line[at:]) or {}


def _opening(fields: dict[str, Any]) -> Opening:
    rows = fields["rows"] if isinstance(fields["rows"], list) else []
    reqs = frozenset(str(row.get("req")) for row in rows if isinstance(row, dict))
    time = fields.get("t")
    return Opening(str(fields["step"]), time if isinstance(time, int | float) and abs(time) < 1e18 else 0, reqs)


def _open_piece(path: Path, fields: dict[str, Any], start: int) -> Piece:
    if "format" not in fields:
        refuse_deep(fields)
        return Piece(path, _glm53_rank(path, fields), fields, start)
    refuse_newer_format(path, fields["format"])
    try:
        header = _build_header(fields)
    except (TypeError, ValueError) as error:
        raise ValueError(error if isinstance(error, TooDeep) else f"the header is damaged: {error}") from None
    return Piece(path, header.rank, header, start)


def _build_header(fields: dict[str, Any]) -> Header:
    if fields["format"] != FORMAT:
        raise ValueError("`format` is not a version number")
    refuse_deep(fields | {"live": [], "checkpoints": []})
    header = build(Header, fields | {"live": []})
    if len({checkpoint.name for checkpoint in header.checkpoints}) < len(header.checkpoints):
        raise ValueError("two checkpoints have one name")
    sizes = header.sizes.tp, header.sizes.pp, header.sizes.dp
    if min(sizes) < 1 or not 0 <= header.rank < sizes[0] * sizes[1] * sizes[2] <= MOST_RANKS:
        raise ValueError("its rank and sizes do not fit together")
    return header


def _glm53_rank(path: Path, fields: dict[str, Any]) -> int:
    """Ranks that could not tell their number all call themselves -1, so a file that was renamed knows better."""
    if named := re.search(r"tap-rank(-?\d{1,9})(?!\d)", path.name):
        return int(named[1])
    rank = fields.get("rank")
    return rank if type(rank) is int and abs(rank) < MOST_RANKS else 0
