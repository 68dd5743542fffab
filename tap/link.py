"""The engine's end of its link to the writer: in a process of its own for a server, and otherwise in this one."""

import logging
import os
import select
import subprocess
import sys
import time
from contextlib import suppress
from typing import Protocol

import msgspec

from .messages.protocol import Feedback, Message, StartMessage, decode_message, encode_message
from .messages.shared import MessageLog, SharedRing

_WAIT_SECONDS = 30
_CLOSE_SECONDS = 10
# A writer is stuck if so many bytes of messages stay unread for so many polls. A large adapter alone is soon read.
_MOST_BACKLOG, _BACKLOG_POLLS = 256 << 20, 4000
# Or glibc hands each step's arrays back to the kernel, and the next step faults their pages in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
_decode_feedback = msgspec.json.Decoder(Feedback).decode


class WriterGoneError(RuntimeError):
    """The writer has died, or no longer reads its messages."""


class Link(Protocol):
    def send(self, message: Message) -> None: ...

    def poll(self) -> list[Feedback]:
        """The answers so far. Raises WriterGoneError once there are no more to come."""

    def drain(self) -> None:
        """Waits until the writer has handled every message."""

    def close(self) -> None:
        """After the last message."""


class InlineLink:
    """For a caller that may wait. Messages are encoded all the same, so that the writer shares no object with it."""

    def __init__(self, start: StartMessage, rings: tuple[SharedRing, SharedRing], log: logging.Logger) -> None:
        from .writer.writer import Writer

        self._writer = Writer(start, *rings, log)

    def send(self, message: Message) -> None:
        self._writer.handle(decode_message(encode_message(message)))

    def poll(self) -> list[Feedback]:
        self._writer.look_around()
        return [self._writer.take_feedback()]

    def drain(self) -> None:
        pass

    def close(self) -> None:
        self._writer.close()


class ProcessLink:
    """Only `drain` and `close` wait. The writer looks for messages by itself, so sending one wakes nobody."""

    def __init__(self, start: StartMessage, rings: tuple[SharedRing, SharedRing]) -> None:
        self._log, self._log_read, self._patience = MessageLog(), 0, _BACKLOG_POLLS
        # This process keeps both ends of `wake`, so that a write to it never raises SIGPIPE.
        self._wake, (self._answers, answer) = os.pipe(), os.pipe()
        self._unparsed, self._waiting = b"", list[Feedback]()
        fds = self._log.fd, self._wake[0], answer, *(ring.fd for ring in rings)
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        try:
            self.send(start)
            for fd in (self._wake[1], self._answers):
                os.set_blocking(fd, False)
            # `subprocess`, as a daemonic worker may have no child of `multiprocessing`. In a session of its own, the
            # writer outlives a signal to the server's process group.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tapreport.tap.writer", *map(str, (os.getpid(), *fds))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
                env=os.environ | threads | _KEEP_FREED_MEMORY | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        except BaseException:
            self._close_files()
            raise
        finally:
            os.close(answer)
        self._ready = select.poll()
        self._ready.register(self._answers, select.POLLIN)

    def send(self, message: Message) -> None:
        self._log.append(encode_message(message))

    def poll(self) -> list[Feedback]:
        is_alive = not self._ready.poll(0) or self._read_answers()
        answers, self._waiting = self._waiting, []
        if not answers and not is_alive:
            raise WriterGoneError(f"the writer's process died, with status {self.process.poll()}")
        if self._log.offset - self._log_read <= _MOST_BACKLOG:
            self._patience = _BACKLOG_POLLS
        elif (patience := self._patience) > 0:
            self._patience = patience - 1
        else:
            raise WriterGoneError("the writer's process stopped reading its messages")
        return answers

    def drain(self) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        with suppress(BlockingIOError):
            os.write(self._wake[1], b"!")
        while self._log_read < self._log.offset:
            if not self._ready.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise WriterGoneError(f"the writer's process gave no answer in {_WAIT_SECONDS} s")
            if not self._read_answers():
                raise WriterGoneError(f"the writer's process died, with status {self.process.wait()}")

    def close(self) -> None:
        self._close_files()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_CLOSE_SECONDS)

    def abandon(self) -> None:
        """Without waiting. `subprocess` reaps the process later."""
        self.process.kill()
        self._close_files()

    def _read_answers(self) -> bool:
        """False at their end."""
        data = os.read(self._answers, 1 << 16)
        *lines, self._unparsed = (self._unparsed + data).split(b"\n")
        self._waiting += map(_decode_feedback, lines)
        self._log_read = self._waiting[-1].log_read if lines else self._log_read
        return bool(data)

    def _close_files(self) -> None:
        for fd in (self._log.fd, *self._wake, self._answers):
            os.close(fd)
