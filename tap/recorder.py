"""The recorder as an engine's hooks see it, on the engine's thread."""

import atexit
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ParamSpec

import torch

from .capture import Capture, Limits
from .folder import Folder
from .frame import Arrival, Frame
from .ledger.auditor import Auditor
from .ledger.keeper import Keeper
from .losses import Losses
from .record import LOST_AUDIT, LOST_STEP, Header
from .rows import Batch, Plan, Roster
from .settings import Settings
from .writer import Writer

P = ParamSpec("P")


class Recorder:
    """A step is `next_step`, `begin`, calls on `capture`, then `commit`. Hooks call these through `guarded`."""

    def __init__(
        self, settings: Settings, header: Header, limits: Limits, device: torch.device, log: logging.Logger
    ) -> None:
        self._settings, self._device = settings, device
        self.capture = Capture(settings, header.checkpoints, limits, device)
        self._roster = Roster(settings, limits.requests, limits.decode_tokens)
        self.auditor = Auditor(self.capture, limits, settings.audit_bytes(device.type))
        self._losses = Losses(log)
        self._writer: Writer | None = None
        self._open: tuple[Batch, Plan] | None = None
        self._step = 0
        self.weight_updates = 0
        # Comings and goings wait here for a step that reaches the writer.
        self._arrivals: dict[str, Arrival] = {}
        self._finished: list[str] = []
        self._announced: set[str] = set()

    @property
    def armed(self) -> bool:
        return self._writer is not None

    @property
    def step(self) -> int:
        """The number of the step that is open, or else of the last one."""
        return self._step

    @property
    def in_step(self) -> bool:
        return self._open is not None

    @property
    def batch(self) -> Batch:
        assert self._open is not None
        return self._open[0]

    def arm(self, header: Header) -> Path:
        """Opens the tap and returns its first file."""
        folder = Folder(self._settings.folder, header, self._settings.max_bytes)
        if error := folder.start():
            self._losses.add(0, "the first file", error)
        keeper = Keeper(self._losses, self.auditor.start_again)
        self._writer = Writer(folder, header, self._roster, keeper, self._losses, self._device)
        atexit.register(self.close)
        return folder.current

    def drain(self) -> None:
        """Waits until all that was committed is written. A server never calls this."""
        if self._writer:
            self._writer.drain()

    def close(self) -> None:
        self.guarded(LOST_STEP, self.commit)()
        self.guarded(LOST_AUDIT, self.close_rows, in_step=False)(None)
        self.auditor.let_go()
        writer, self._writer = self._writer, None
        if writer:
            atexit.unregister(self.close)
            writer.close()

    def guarded(self, lost: str, action: Callable[P, object], *, in_step: bool = True) -> Callable[P, None]:
        """`action`, run only while recording. An error in it becomes an `err` record of having lost `lost`."""

        def attempt(*args: P.args, **kwargs: P.kwargs) -> None:
            if not (self.in_step if in_step else self.armed):
                return
            try:
                if torch.is_inference_mode_enabled():
                    action(*args, **kwargs)
                else:
                    with torch.inference_mode():
                        action(*args, **kwargs)
            except Exception as error:
                self.lose(lost, error)

        return attempt

    def lose(self, lost: str, error: str | BaseException) -> None:
        if lost == LOST_STEP:
            self._open = None
        self._losses.add(self._step, lost, error)

    def engine_failed(self, error: Exception) -> None:
        """The step's buffers are half written, so only the error is kept."""
        self._open = None
        self.lose("the step in which the engine crashed", error)

    def admit(self, seat: int, arrival: Arrival) -> None:
        self._roster.admit(seat, arrival.admission)
        self._arrivals[arrival.admission.req] = arrival

    def finish(self, reqs: Iterable[str]) -> None:
        for req in reqs:
            self._arrivals.pop(req, None)
            if req in self._announced:
                self._announced.remove(req)
                self._finished.append(req)

    def close_rows(self, reqs: Iterable[str] | None) -> None:
        """Between steps: a last look at the cache rows of requests that have ended, or with None, of all."""
        if self._writer and (entry := self.auditor.close_rows(reqs)):
            if entry.audited and (numbers := self.capture.send()[0]):
                self._writer.submit_aside(self._step, entry, numbers)
            else:
                self.submit_line(entry.unseen(self._step).encode, LOST_AUDIT)

    def submit_line(self, make: Callable[[], bytes], lost: str = "a record") -> None:
        """Writes a line after the last step's. `make` runs on the writer's thread, and may wait for the device."""
        if self._writer:
            self._writer.submit_line(self._step, make, lost)

    def next_step(self) -> None:
        self._step += 1
        self.auditor.open_step()

    def begin(self, batch: Batch) -> None:
        plan = self._roster.plan(self._step, batch)
        self.capture.begin(plan)
        self.auditor.begin(batch)
        self._open = batch, plan

    def commit(self) -> None:
        if self._open is None or self._writer is None:
            return
        (batch, plan), self._open = self._open, None
        numbers, vectors = self.capture.send()
        entry = self.auditor.close_step(batch, delivered=numbers is not None)
        if numbers is None:
            self.lose(LOST_STEP, "the ring was full: the writer could not keep up")
            return
        finished, arrivals, now = self._finished, list(self._arrivals.values()), round(time.time(), 3)
        self._announced.update(self._arrivals)
        self._finished, self._arrivals = [], {}
        self._writer.submit(
            Frame(self._step, now, self.weight_updates, finished, arrivals, batch, plan, numbers, vectors, entry)
        )
