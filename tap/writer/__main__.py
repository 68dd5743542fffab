"""The writer's process. It runs until the engine has shut down or died, and then writes what it has.

Its arguments are the engine's process id, and the files of its messages, wake-ups, answers and two rings.
"""

import gc
import logging
import mmap
import os
import select
import signal
import sys
import time
from contextlib import suppress

import msgspec

from tapreport.tap.messages.protocol import EndMessage, Feedback, Message, StartMessage, decode_message
from tapreport.tap.messages.shared import MessageLog, SharedRing

from .writer import Writer

_POLL_MS = 25
_COPY_POLL_MS = 2
_LAST_COPY_SECONDS = 2  # how long a copy may still take once the engine has closed its end


class _Server:
    def __init__(self, engine: int, log: int, wake: int, answers: int, *rings: int) -> None:
        self._engine, self._log, self._wake, self._answers = engine, MessageLog(log), wake, answers
        self._ready = select.poll()
        self._ready.register(wake, select.POLLIN)
        os.set_blocking(answers, False)
        self._unsent, self._last = b"", Feedback()
        self._gone_since: float | None = None
        start = decode_message(next(self._log.read()))
        assert isinstance(start, StartMessage)
        numbers, vectors = (SharedRing(fd, os.fstat(fd).st_size - mmap.PAGESIZE) for fd in rings)
        self._writer = Writer(start, numbers, vectors, logging.getLogger("tapreport"))
        self._handled = self._log.offset

    def run(self) -> None:
        gc.freeze()
        gc.set_threshold(50_000)  # a step makes hundreds of objects, and next to no cycles
        while True:
            was_gone = self._gone_since is not None
            for data in self._log.read():
                if not self._handle(data):
                    self._writer.close()
                    return
                self._handled = self._log.offset
            if was_gone:
                self._writer.engine_died()
                self._writer.close()
                return
            self._rest(_POLL_MS)

    def _handle(self, data: memoryview) -> bool:
        """False for the last message."""
        try:
            message: Message = decode_message(data)
        except msgspec.DecodeError as error:
            self._writer.record_error("a record", error)
            return True
        while not self._writer.has_arrived(message):
            if self._gone_since is not None and time.monotonic() - self._gone_since > _LAST_COPY_SECONDS:
                self._writer.never_arrived(message)
                return True
            self._rest(_COPY_POLL_MS)
        self._writer.handle(message)
        if self._writer.is_due:
            self._answer()
        return not isinstance(message, EndMessage) or message.error is not None

    def _rest(self, milliseconds: int) -> None:
        self._answer()
        if self._gone_since is not None:
            time.sleep(milliseconds / 1000)
        # A process that the engine forked may keep the pipe open.
        elif (self._ready.poll(milliseconds) and not os.read(self._wake, 1 << 12)) or os.getppid() != self._engine:
            self._gone_since = time.monotonic()

    def _answer(self) -> None:
        """An idle engine reads nothing, so this never waits, and repeats nothing."""
        self._writer.look_around()
        if not self._unsent:
            feedback = self._writer.take_feedback()
            feedback.log_read = self._handled
            if feedback != self._last:
                self._unsent, self._last = msgspec.json.encode(feedback) + b"\n", feedback
        with suppress(BlockingIOError, BrokenPipeError):
            self._unsent = self._unsent and self._unsent[os.write(self._answers, self._unsent) :]


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a service manager signals every process
        signal.signal(number, signal.SIG_IGN)
    _Server(*map(int, sys.argv[1:])).run()


if __name__ == "__main__":
    main()
