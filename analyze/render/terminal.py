"""Writes lines to the terminal: coloured on a screen, plain in a pipe."""

import re
import sys

from rich.console import Console
from rich.text import Text

from ..findings import Finding, Verdict

STYLES = {Verdict.FAULT: "bold red", Verdict.CLEAN: "bold green", Verdict.INCONCLUSIVE: "bold yellow"}
# Request ids and tokens come from a server's clients, and must not steer the terminal.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def place_of(finding: Finding) -> str:
    places = {"step": finding.step, "rank": finding.rank, "position": finding.pos}
    return " · ".join(f"{name} {value}" for name, value in places.items() if value is not None)


class Terminal:
    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Each part is text, or text and a style."""
        styled = [(printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts]
        if self._console.is_terminal:
            self._console.print(Text.assemble(*styled))
        else:
            sys.stdout.write("".join(text for text, _ in styled).rstrip() + "\n")

    def heading(self, text: str) -> None:
        self.line()
        self.line((text, "bold"))

    def verdict(self, verdict: Verdict, title: str, place: str = "") -> None:
        self.line((verdict.name, STYLES[verdict]), "  ", (title, "bold"), "    ", (place, "dim"))

    def sentences(self, text: str) -> None:
        for sentence in re.split(r"(?<=\.) (?=\S)", text):
            self.line("  ", sentence)
