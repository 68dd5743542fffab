"""Holds the recorder's own errors until they can be written to the tap."""

import logging
from dataclasses import replace

from tapreport.tap.format.records import ErrorRecord

_MOST_KINDS = 256
_MOST_LOGGED = 20


def error_text(error: str | BaseException) -> str:
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return text[:500].encode(errors="replace").decode()


def merged(earlier: ErrorRecord, later: ErrorRecord) -> ErrorRecord:
    first, last = min(earlier.step, later.step), max(earlier.last_step, later.last_step)
    return replace(later, step=first, last_step=last, count=earlier.count + later.count)


class ErrorQueue:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._waiting: dict[tuple[str, str], ErrorRecord] = {}
        self._logged: set[str] = set()

    def add(self, step: int, lost: str, error: str | BaseException) -> None:
        text = error_text(error)
        self.put(ErrorRecord(text, lost, step, step))
        if text not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add(text)
            self._log.warning("tapreport lost %s at step %d: %s", lost, step, text)

    def put(self, record: ErrorRecord) -> None:
        """Repeats are folded, so memory stays bounded while nothing can be written."""
        if len(self._waiting) >= _MOST_KINDS and (record.lost, record.err) not in self._waiting:
            record = replace(record, err="too many different errors to list", lost="parts of steps")
        if earlier := self._waiting.get((record.lost, record.err)):
            record = merged(earlier, record)
        self._waiting[record.lost, record.err] = record

    def drain(self) -> list[ErrorRecord]:
        waiting, self._waiting = self._waiting, {}
        return list(waiting.values())
