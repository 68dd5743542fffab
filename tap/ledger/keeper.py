"""Keeps a ledger only while it has seen every step, so that a gap in its books never becomes a false alarm."""

from collections.abc import Callable

from ..events import Audit
from ..losses import Losses
from ..mixing import Hashes
from ..prefixes import Prefixes
from ..record import Step
from ..rows import Batch
from .entry import Entry
from .ledger import Arrays, Ledger


class Keeper:
    def __init__(self, losses: Losses, ask_for_snapshot: Callable[[], None]) -> None:
        self._losses, self._ask_for_snapshot = losses, ask_for_snapshot
        self._ledger: Ledger | None = None
        self._step = 0

    def step(
        self, step: Step, batch: Batch, entry: Entry | None, got: Arrays, keys: Hashes, prefixes: Prefixes
    ) -> Audit | None:
        if entry is None:
            return None
        ledger, self._ledger = self._ledger if step.step == self._step + 1 else None, None
        try:
            ledger = Ledger(entry.layout) if entry.layout else ledger
            if ledger:
                audit = ledger.step(step, batch, entry, got, keys, prefixes)
                self._ledger, self._step = ledger, step.step
                return audit
        except Exception as error:
            self._losses.add(step.step, "the cache ledger", error)
        self._ask_for_snapshot()
        return Audit(step.step)

    def aside(self, step: int, entry: Entry, got: Arrays) -> Audit:
        if self._ledger and step == self._step:
            return self._ledger.aside(step, entry, got)
        return entry.unseen(step)
