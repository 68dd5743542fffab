"""docs/reports.md explains every kind of finding that a report can hold."""

import ast
import re
from pathlib import Path

from tapreport.analyze.checks import ranks
from tapreport.analyze.checks.cache import wording
from tapreport.analyze.result.kinds import KINDS

ROOT = Path(__file__).parents[3]
SOURCES = (
    "analyze/checks/**/*.py",
    "analyze/glm53/*.py",
    "analyze/reader/gaps.py",
    "tap/**/*.py",
)
KIND_AT = {"Finding": 0, "_finding": 0, "_fault": 0, "Event": 0, "_events": 0, "weights_finding": 1}


def kinds_in_the_source():
    kinds = {*wording._KINDS, *(row[0] for row in (*ranks._BY_TOKEN, *ranks._BY_REQUEST))}
    for path in (path for pattern in SOURCES for path in ROOT.glob(pattern)):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args) if len(args) > KIND_AT.get(
                    name, len(args)
                ):
                    kinds.update(each.value for each in ast.walk(args[KIND_AT[name]]) if isinstance(each, ast.Constant))
    return {kind for kind in kinds if isinstance(kind, str)}


def test_each_kind_has_its_causes_and_a_next_step():
    section = (ROOT / "docs/reports.md").read_text().split("\n## Findings\n")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]
    assert {len(cells) for cells in rows} == {4}
    assert {kind for cells in rows for kind in re.findall(r"`(\w+)`", cells[0])} == kinds_in_the_source()


def test_each_kind_has_its_place_in_a_step():
    assert set(KINDS) == kinds_in_the_source()
