"""Picks the row to compare in each dump."""

from typing import Any

from tapreport.analyze.reader.dump import Dump
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import listed


def same_prefix(a: dict[str, Any], b: dict[str, Any]) -> bool:
    """By prefix key. In another recorder's dump, which has no keys, the token is all there is to go by."""
    name = "key" if a.get("key") and b.get("key") else "tok"
    return a.get(name) is None or b.get(name) is None or bool(a[name] == b[name])


def pair_rows(a: Dump, b: Dump, pos: int, reqs: list[str]) -> tuple[int, int]:
    """One `--req` narrows each dump that has such a request. Two narrow one dump each."""
    if len(reqs) > 2:
        raise InputError("give --req once, or once for each dump")
    sides = [_rows_at(a, pos), _rows_at(b, pos)]
    if reqs:
        wanted = zip((a, b), sides, (reqs[0], reqs[-1]), strict=True)
        narrowed = [_matching(dump, rows, req) for dump, rows, req in wanted]
        if not (all(narrowed) if len(reqs) == 2 else any(narrowed)):
            raise InputError(f"no request at position {pos} matches --req. {_choices(a, b, sides)}")
        sides = [narrow or rows for narrow, rows in zip(narrowed, sides, strict=True)]
    pairs = [(i, j) for i in sides[0] for j in sides[1]]
    if a.path.resolve() == b.path.resolve():  # twins in one dump: a row against itself proves nothing
        pairs = [(i, j) for i, j in pairs if i != j and ((j, i) not in pairs or i < j)] or pairs
    pairs = [(i, j) for i, j in pairs if same_prefix(a.rows[i], b.rows[j])] or pairs
    pairs = [(i, j) for i, j in pairs if a.rows[i]["req"] == b.rows[j]["req"]] or pairs
    if len(pairs) > 1:
        advice = "Choose with --req, given once or once for each dump."
        raise InputError(f"position {pos} is ambiguous. {_choices(a, b, sides)} {advice}")
    return pairs[0]


def _rows_at(dump: Dump, pos: int) -> list[int]:
    rows = {row["req"]: i for i, row in enumerate(dump.rows) if row["pos"] == pos}
    if not rows:
        held = listed(sorted({row["pos"] for row in dump.rows}), 24) or "none"
        raise InputError(f"{dump.path} has no row at position {pos}. Its positions: {held}")
    return list(rows.values())


def _matching(dump: Dump, rows: list[int], req: str) -> list[int]:
    return [i for i in rows if dump.rows[i]["req"] == req] or [i for i in rows if req in dump.rows[i]["req"]]


def _choices(a: Dump, b: Dump, sides: list[list[int]]) -> str:
    named = zip((a, b), sides, strict=True)
    return " ".join(f"{dump.path.name} has {listed(dump.rows[i]['req'] for i in rows)}." for dump, rows in named)
