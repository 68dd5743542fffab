"""The background thread that turns frames into lines and dumps. Nothing that it does can stall serving."""

import queue
import threading
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from .alarms import any_alarm
from .dumps import build_dump, serialise
from .folder import Folder
from .frame import Frame, assemble
from .losses import Losses
from .prefixes import Prefixes
from .record import LOST_DUMP, LOST_STEP, Header, Step
from .rows import Roster
from .splits import SplitWatch

_IDLE_SECONDS = 0.25
_POLL_SECONDS = 0.001
_CLOSE_SECONDS = 10


class Writer:
    def __init__(self, folder: Folder, header: Header, roster: Roster, losses: Losses, device: torch.device) -> None:
        self._folder, self._header, self._losses, self._device = folder, header, losses, device
        self._prefixes = Prefixes()
        self._splits = SplitWatch(header, roster)
        self._last_fed = 0
        self._frames: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tapreport-writer", daemon=True)
        self._thread.start()

    def submit(self, frame: Frame) -> None:
        self._frames.put(frame)

    def close(self) -> None:
        self._frames.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        if self._device.type != "cpu" and self._device.index is not None:
            torch.accelerator.set_device_index(self._device.index)  # or this thread opens a context on device 0
        while True:
            with suppress(queue.Empty):
                if (frame := self._frames.get(timeout=_IDLE_SECONDS)) is None:
                    break
                self._handle(frame)
            self._write_losses()
        self._write_losses()
        self._folder.close()

    def _handle(self, frame: Frame) -> None:
        parcels = [parcel for parcel in (frame.numbers, frame.vectors) if parcel]
        try:
            while not all(parcel.arrived() for parcel in parcels):
                time.sleep(_POLL_SECONDS)
            self._write(frame)
        except Exception as error:
            self._losses.add(frame.step, LOST_STEP, error)
        finally:
            for parcel in parcels:
                parcel.released = True

    def _write(self, frame: Frame) -> None:
        if frame.step != self._last_fed + 1:
            self._prefixes.miss_steps()
        try:
            if self._folder.needs_segment():
                self._folder.open_segment(frame.step, self._prefixes.snapshot())
        finally:  # the requests' histories must go on even when the disk does not
            step = assemble(frame, self._prefixes)
            self._last_fed = frame.step
            split_rows = self._splits.new_splits(frame, step)
        if split_rows or any_alarm(step, self._header.speculative):
            self._folder.mark_fault()
        self._write_losses()  # before their step, where a reader that stops at it has seen them
        try:
            step = replace(step, dump=self._dump(frame, step, split_rows))
        except Exception as error:
            self._losses.add(frame.step, LOST_DUMP, error)
        self._folder.write(step.encode())

    def _dump(self, frame: Frame, step: Step, split_rows: list[int]) -> str | None:
        held = frame.plan.held
        split = np.isin(held, split_rows)
        chosen = frame.plan.ordered | split
        if not chosen.any():
            return None
        if frame.vectors is None:
            raise MemoryError("the ring of vectors was full")
        vectors = frame.vectors.open()
        self._folder.check_dump_fits(sum(tensor[0].nbytes for tensor in vectors.values()) * int(chosen.sum()))
        name = self._folder.write_dump(step.step, serialise(build_dump(self._header, step, held, chosen, vectors)))
        if split.any():
            self._splits.count_dump()
        if len(vectors) < step.prints.hashes.any(0).sum():
            reason = "it lacks its last checkpoints, for want of room: narrow VLLM_TAP_ROWS or VLLM_TAP_REQ"
            self._losses.add(step.step, LOST_DUMP, reason)
        return name

    def _write_losses(self) -> None:
        for loss in self._losses.take():
            try:
                self._folder.write(loss.encode())
            except OSError:
                self._losses.keep(loss)
