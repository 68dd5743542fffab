"""The thread that hands messages to the writer once the device has copied their tensors."""

import queue
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import torch

from tapreport.tap.format.records import LOST_STEP, LOST_WEIGHTS
from tapreport.tap.messages.errors import ErrorQueue
from tapreport.tap.messages.protocol import Feedback, Message, WeightsMessage

from .ring import record_event
from .weights import PendingWeights

_IDLE_SECONDS = 0.25
_POLL_SECONDS = 0.001
_CLOSE_SECONDS = 10


class Receiver(Protocol):
    """The writer, or whatever stands for it. None of these raises."""

    def handle(self, message: Message) -> Feedback: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


_Job = tuple[Message, Any, PendingWeights | None]  # the second is a device event, or None


class Sender:
    def __init__(self, receiver: Receiver, errors: ErrorQueue, device: torch.device) -> None:
        self._receiver, self._errors, self._device = receiver, errors, device
        self.feedback: deque[Feedback] = deque()  # for the engine's thread to take
        self._jobs: queue.SimpleQueue[_Job | threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tapreport-writer", daemon=True)
        self._thread.start()

    def send(self, message: Message, weights: PendingWeights | None = None) -> None:
        """Call it after the copies to the host are queued. `weights` fills in a `WeightsMessage`'s tensors."""
        self._jobs.put((message, record_event(self._device), weights))

    def drain(self) -> None:
        self._jobs.put(done := threading.Event())
        done.wait()

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        if self._device.type != "cpu" and self._device.index is not None:
            torch.accelerator.set_device_index(self._device.index)  # or this thread opens a context on device 0
        while True:
            with suppress(queue.Empty):
                if (job := self._jobs.get(timeout=_IDLE_SECONDS)) is None:
                    break
                if isinstance(job, threading.Event):
                    job.set()
                else:
                    self._deliver(*job)
                del job  # it may hold pinned memory
            self._send_errors()
            self._receiver.flush()
        self._send_errors()
        self._receiver.close()

    def _deliver(self, message: Message, copied: Any, weights: PendingWeights | None) -> None:
        try:
            while copied is not None and not copied.query():
                time.sleep(_POLL_SECONDS)
            if weights and isinstance(message, WeightsMessage):
                message = message._replace(record=replace(message.record, tensors=weights.collect()))
        except Exception as error:  # the device has failed
            self._errors.add(message.step, LOST_WEIGHTS if weights else LOST_STEP, error)
            return
        self._send_errors()
        self.feedback.append(self._receiver.handle(message))

    def _send_errors(self) -> None:
        for record in self._errors.drain():
            self._receiver.handle(record)
