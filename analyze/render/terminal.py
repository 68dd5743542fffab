"""Writes lines to the terminal: coloured on a screen, and plain in a pipe or with NO_COLOR."""

import os
import re
import sys

from ..findings import Finding, Verdict

STYLES = {Verdict.FAULT: "bold red", Verdict.CLEAN: "bold green", Verdict.INCONCLUSIVE: "bold yellow"}
# Request ids and tokens come from a server's clients, and must not steer the terminal.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_SENTENCES = 8  # on lines of their own


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def place_of(finding: Finding) -> str:
    places = {"step": finding.step, "rank": finding.rank, "position": finding.pos}
    return " · ".join(f"{name} {value}" for name, value in places.items() if value is not None)


class Terminal:
    def __init__(self) -> None:
        self._plain = not sys.stdout.isatty() or bool(os.environ.get("NO_COLOR"))

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Each part is text, or text and a style."""
        self._write([(printable(p), "") if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts])

    def _write(self, styled: list[tuple[str, str]]) -> None:
        if self._plain:
            sys.stdout.write("".join(text for text, _ in styled).rstrip() + "\n")
        else:
            from rich import get_console
            from rich.text import Text

            get_console().print(Text.assemble(*styled), soft_wrap=True)

    def heading(self, text: str) -> None:
        self.line()
        self.line((text, "bold"))

    def verdict(self, verdict: Verdict, title: str, place: str = "") -> None:
        self.line((verdict.name, STYLES[verdict]), "  ", (title, "bold"), "    ", (place, "dim"))

    def sentences(self, text: str) -> None:
        for sentence in re.split(r"(?<=\.) (?=\S)", text, maxsplit=_MOST_SENTENCES - 1):
            self.line("  ", sentence)


class Draft(Terminal):
    """Writes nothing, and counts the rows that its lines would take on a screen."""

    def __init__(self, columns: int) -> None:
        self._columns, self.rows = columns, 0

    def _write(self, styled: list[tuple[str, str]]) -> None:
        self.rows += max(1, -(-sum(len(text) for text, _ in styled) // self._columns))
