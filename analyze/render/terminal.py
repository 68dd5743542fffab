"""Writes lines to the terminal: coloured on a screen, and plain in a pipe or with NO_COLOR."""

import os
import re
import sys
from itertools import zip_longest

from tapreport.analyze.result.finding import Verdict
from tapreport.analyze.result.phrases import printable
from tapreport.analyze.result.result import Table

SCREEN_ROWS, SCREEN_COLUMNS = 50, 120
STYLES = {Verdict.FAULT: "bold red", Verdict.CLEAN: "bold green", Verdict.INCONCLUSIVE: "bold yellow"}
_WIDEST_COLUMN = 100
_MOST_SENTENCES = 8  # on lines of their own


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

    def table(self, table: Table) -> None:
        rows = [table.header, *table.rows] if table.header else table.rows
        widths = [
            min(_WIDEST_COLUMN, max(map(len, column)))
            for column in zip_longest(*(row[:-1] for row in rows), fillvalue="")
        ]
        if table.title:
            self.line((table.title, "bold"))
        for number, row in enumerate(rows, -bool(table.header)):
            cells = [
                cell.ljust(widths[at]) if at < table.text_columns else cell.rjust(widths[at])
                for at, cell in enumerate(row[:-1])
            ]
            style = {-1: "bold"}.get(number, "red" if number in table.marked else "")
            self.line("  " if table.title else "", ("  ".join([*cells, row[-1]]), style))

    def sentences(self, text: str) -> None:
        for sentence in re.split(r"(?<=\.) (?=\S)", text, maxsplit=_MOST_SENTENCES - 1):
            self.line("  ", sentence)


class LineCounter(Terminal):
    """Writes nothing, and counts the rows that its lines would take on a screen."""

    def __init__(self, columns: int) -> None:
        self._columns, self.rows = columns, 0

    def _write(self, styled: list[tuple[str, str]]) -> None:
        self.rows += max(1, -(-sum(len(text) for text, _ in styled) // self._columns))
