"""Progress on stderr: a bar on a screen, and a line now and then in a log. Short runs show neither."""

import sys
import time
from typing import Any

BAR_AFTER_S = 1.0
LINE_EVERY_S = 15.0


class Progress:
    def __init__(self, label: str, total: int, shown: bool) -> None:
        self._label, self._total, self._shown = label, max(total, 1), shown
        self._done, self._on_screen = 0, sys.stderr.isatty()
        self._due = time.monotonic() + (BAR_AFTER_S if self._on_screen else LINE_EVERY_S)
        self._bar: Any = None

    def advance(self, size: int) -> None:
        self._done += size
        if not self._shown or time.monotonic() < self._due:
            return
        if self._on_screen:
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=self._done)
        else:
            self._due = time.monotonic() + LINE_EVERY_S
            print(f"{self._label}: {self._done / self._total:.0%} of {self._total / 1e9:.1f} GB", file=sys.stderr)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _start_bar(self) -> Any:
        from rich import progress
        from rich.console import Console

        columns = progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
        bar = progress.Progress(
            self._label, progress.BarColumn(), *columns, console=Console(stderr=True), transient=True
        )
        bar.add_task("", total=self._total, completed=self._done)
        bar.start()
        return bar
