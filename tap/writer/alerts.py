"""Prints a line on the server's standard error for each fault, at a limited rate."""

import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

from tapreport.tap.format.audit import Event

_BURST, _SECONDS_PER_LINE = 10, 6
_LONGEST_ID = 200


def announce(message: str) -> None:
    """Not through a log, which a user may have turned down. A request's id cannot break the line."""
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
    with suppress(OSError, ValueError):
        sys.stderr.write(f"tapreport: {line}\n")
        sys.stderr.flush()


class Alerts:
    def __init__(self, folder: Path, rank: int) -> None:
        self.command, self._rank = f"tapreport {shlex.quote(str(folder))}", rank
        self._allowance, self._since = float(_BURST), time.monotonic()
        self._kinds: set[str] = set()
        self._left_out = 0

    def alert(self, event: Event, step: int) -> None:
        """The first fault of each kind is always printed."""
        if event.kind in self._kinds and not self._take_line():
            self._left_out += 1
            return
        self._kinds.add(event.kind)
        req = event.req[:_LONGEST_ID]
        whose, option = (f" req {req}", f" --req {shlex.quote(req)}") if req else ("", "")
        where = f" at {event.checkpoints[0]}" if event.checkpoints else ""
        announce(f"FAULT {event.kind} step {step} rank {self._rank}{whose}{where}; run: {self.command}{option}")

    def summarize(self, is_last: bool = False) -> None:
        if self._left_out and (is_last or self._take_line()):
            announce(f"rank {self._rank} found {self._left_out:,} more faults; run: {self.command}")
            self._left_out = 0

    def _take_line(self) -> bool:
        now = time.monotonic()
        self._allowance, self._since = min(self._allowance + (now - self._since) / _SECONDS_PER_LINE, _BURST), now
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True
