"""Keeps a writer running, and counts what is lost while there is none. After `arm`, no failure of it is raised."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from .capture.ring import D2HRing
from .control import ControlFile
from .format.records import LOST_STEP, ErrorRecord, Header
from .link import InlineLink, Link, ProcessLink, WriterGoneError
from .messages.errors import ErrorQueue
from .messages.protocol import EndMessage, ErrorMessage, Feedback, Message, StartMessage
from .settings import Settings

# After the first restart, the pause before each next one doubles up to this.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 300.0


class Sender:
    def __init__(self, numbers: D2HRing, vectors: D2HRing, log: logging.Logger) -> None:
        self._numbers, self._vectors, self._log = numbers, vectors, log
        self._errors = ErrorQueue(log)
        self.link: Link | None = None
        self.settings = Settings()
        self._header: Header | None = None
        self._pid = self._changes_read = self._accounted = 0  # the last is a step
        self._why_gone, self._next_start, self._pause = "", 0.0, _FIRST_PAUSE_SECONDS

    @property
    def is_armed(self) -> bool:
        return self._header is not None

    def arm(self, settings: Settings, header: Header) -> Path:
        self.settings, self._changes_read, self._pid = settings, ControlFile(settings.folder).offset, os.getpid()
        link = self._start(header, 0, 0)
        try:
            link.drain()
        except WriterGoneError:
            self._abandon(link)
            raise
        self.link, self._header = link, header
        self._send_errors()
        return Path(next(feedback.path for feedback in self.poll(0, 0) if feedback.path))

    def send(self, message: Message) -> None:
        if self.link:
            self.link.send(message)

    def record_error(self, step: int, lost: str, error: str | BaseException) -> None:
        self._errors.add(step, lost, error)
        self._send_errors()

    def poll(self, step: int, live: int) -> list[Feedback]:
        """Call it between steps. `step` is the last, and `live` counts the requests."""
        try:
            answers = self.link.poll() if self.link else []
        except WriterGoneError as error:
            self._abandon(self.link)
            self.link, self._why_gone, answers = None, str(error), []
            self._log.warning("tapreport: %s. Serving goes on, and a new writer will count the lost steps", error)
        if self.link is None:
            return self._restart(step, live) if time.monotonic() >= self._next_start else self._release()
        for feedback in answers:
            self._numbers.release(feedback.numbers_read)
            self._vectors.release(feedback.vectors_read)
            self._accounted, self._changes_read = feedback.step, feedback.changes_read or self._changes_read
        return answers

    def drain(self) -> None:
        if self.link:
            self.link.drain()

    def close(self, step: int) -> None:
        if self._header is None or os.getpid() != self._pid:  # a forked child does not end its parent's run
            return
        self._next_start = 0  # a last writer can still say what was lost
        with suppress(Exception):
            while self.poll(step, 0) and isinstance(self.link, ProcessLink) and self.link.process.poll() is not None:
                pass
            self.send(EndMessage(step))
        link, self.link, self._header = self.link, None, None
        if link:
            link.close()
        for ring in (self._numbers, self._vectors):
            ring.host.close()

    def _start(self, header: Header, step: int, live: int) -> Link:
        start, rings = (
            StartMessage(self.settings, header, self._changes_read, step, live),
            (self._numbers.host, self._vectors.host),
        )
        return ProcessLink(start, rings) if rings[0].fd >= 0 else InlineLink(start, rings, self._log)

    def _restart(self, step: int, live: int) -> list[Feedback]:
        self._release()
        if self._header is None:
            return []
        self._next_start = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        try:
            self.link = self._start(self._header, step, live)
        except OSError as error:
            self._log.warning("tapreport could not start a new writer: %s", error)
            return []
        if step > self._accounted:
            self._errors.put(ErrorRecord(self._why_gone, LOST_STEP, self._accounted + 1, step, step - self._accounted))
        self._errors.put(ErrorRecord(self._why_gone, "the live requests' tokens and settings", step + 1, step + 1))
        self._send_errors()
        return [Feedback(resend_block_tables=True)]

    def _release(self) -> list[Feedback]:
        self._numbers.release_all()
        self._vectors.release_all()
        return []

    def _send_errors(self) -> None:
        for record in self._errors.drain() if self.link else ():
            try:
                self.send(ErrorMessage(record))
            except OSError:
                self._errors.put(record)

    @staticmethod
    def _abandon(link: Link | None) -> None:
        if isinstance(link, ProcessLink):
            link.abandon()
