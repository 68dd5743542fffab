"""How much the text output says of each thing."""

import sys
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

ALL = sys.maxsize


@dataclass(frozen=True)
class Verbosity:
    findings: int = ALL  # in each section. With a limit, findings that repeat count as one.
    explained: int = ALL  # those of them that have their message
    explained_per_kind: int = ALL
    requests: int = ALL
    decoded: int = ALL  # those of them that are shown as text too
    other_runs: int = ALL
    blind_spots: int = ALL
    details: bool = True
    coverage: bool = True  # what each check covered, and not only its name
    cuts_lines: bool = False


FULL = Verbosity()
FOLDED = Verbosity(findings=8)
EVERY_TITLE = Verbosity(explained_per_kind=10)

_ROOMIEST = Verbosity(8, 8, requests=12, decoded=12, other_runs=4, blind_spots=12, cuts_lines=True)
_CUTS: list[dict[str, Any]] = [
    {"details": False},
    {"decoded": 2},
    {"requests": 8},
    {"coverage": False},
    {"requests": 4, "other_runs": 2},
    {"findings": 4, "blind_spots": 6},
    {"explained": 2, "requests": 2},
    {"explained": 1, "decoded": 1, "other_runs": 1},
    {"findings": 2, "explained": 0, "decoded": 0, "blind_spots": 3},
]
# Each says less than the one before. The findings are the last to be cut.
ONE_SCREEN = tuple(accumulate(_CUTS, lambda last, cut: replace(last, **cut), initial=_ROOMIEST))
