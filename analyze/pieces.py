"""Finds the tap files, and cuts each at its headers."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..tap.record import FORMAT, Header
from ..tap.shapes import build
from .errors import InputError, refuse_newer_format
from .lines import parse_line, read_lines

_PATTERNS = [f"{folder}tap-rank*.jsonl{suffix}" for folder in ("", "*/") for suffix in ("", ".gz")]
_MOST_RANKS = 1 << 16
_EDGE = 4096  # a header is looked for only this near the ends of a line


@dataclass
class Piece:
    """The lines from one header to the next: a segment, or one rank's part of a glm53 run."""

    path: Path
    rank: int
    header: Header | dict[str, Any]  # a dict in glm53, empty if the file has none
    start: int
    line: int  # the number of the line at `start`
    end: int | None = None
    time: float | None = None  # of a glm53 piece's first step


def find_files(path: Path) -> list[Path]:
    """Those in the folder itself or, if it has none, one level down, where several hosts' copies may be."""
    if path.is_file():
        if path.suffix == ".pt":
            raise InputError(f"{path} is a dump: use `tapreport compare`")
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} does not exist")
    for patterns in (_PATTERNS[:2], _PATTERNS[2:]):
        if files := sorted(file for pattern in patterns for file in path.glob(pattern) if file.is_file()):
            return files
    raise InputError(f"no tap-rank*.jsonl in {path}: was the server started with VLLM_TAP=1 and this VLLM_TAP_DIR?")


def cut(path: Path) -> tuple[list[Piece], int]:
    """The file's pieces, and how many lines come before the first of them."""
    pieces: list[Piece] = []
    strays = 0
    for number, (offset, line) in enumerate(read_lines(path), 1):
        wants_time = bool(pieces) and isinstance(pieces[-1].header, dict) and pieces[-1].time is None
        if pieces and not wants_time and b'"header"' not in line[:_EDGE] + line[-_EDGE:]:
            continue
        at, fields = _parse_end(line)
        if fields.get("header"):
            if pieces:
                pieces[-1].end = offset + at
            pieces.append(_open_piece(path, fields, offset + len(line), number))
        elif "step" in fields and "hash" in fields and not pieces:
            raise InputError(f"{path}, line {number}: a step comes before any header, so it cannot be decoded")
        elif "step" in fields and "rows" in fields:
            if not pieces:
                pieces.append(Piece(path, _glm53_rank(path, fields), {}, offset, number))
            pieces[-1].time = fields["t"] if isinstance(fields.get("t"), int | float) else 0
        elif not pieces:
            strays += bool(line.strip())
    return pieces, strays


def _parse_end(line: bytes) -> tuple[int, dict[str, Any]]:
    """A glm53 restart appends its header to whatever a crash left of the last line."""
    if (fields := parse_line(line)) is not None:
        return 0, fields
    at = max(0, line.rfind(b'{"header"'))
    return at, parse_line(line[at:]) or {}


def _open_piece(path: Path, fields: dict[str, Any], start: int, number: int) -> Piece:
    if "format" not in fields:
        return Piece(path, _glm53_rank(path, fields), fields, start, number + 1)
    refuse_newer_format(path, fields["format"])
    try:
        if fields["format"] != FORMAT:
            raise ValueError("`format` is not a version number")
        header = build(Header, fields | {"live": []})
        sizes = header.sizes.tp, header.sizes.pp, header.sizes.dp
        if min(sizes) < 1 or not 0 <= header.rank < sizes[0] * sizes[1] * sizes[2] <= _MOST_RANKS:
            raise ValueError("its rank and sizes do not fit together")
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}, line {number}: the header is damaged: {error}") from None
    return Piece(path, header.rank, header, start, number + 1)


def _glm53_rank(path: Path, fields: dict[str, Any]) -> int:
    if named := re.match(r"tap-rank(-?\d{1,9})\.", path.name):
        return int(named[1])
    return fields["rank"] if isinstance(fields.get("rank"), int) else 0
