"""The background thread that turns frames into lines and dumps. Nothing that it does can stall serving."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from .alarms import Alarms
from .channel import Parcel
from .dumps import build_dump, serialise
from .folder import Folder
from .frame import Frame, assemble
from .ledger.entry import Entry
from .ledger.keeper import Keeper
from .losses import Losses
from .prefixes import Prefixes
from .record import LOST_AUDIT, LOST_DUMP, LOST_STEP, Header, Step
from .rows import Roster
from .splits import SplitWatch

_IDLE_SECONDS = 0.25
_POLL_SECONDS = 0.001
_CLOSE_SECONDS = 10


class Writer:
    def __init__(
        self, folder: Folder, header: Header, roster: Roster, keeper: Keeper, losses: Losses, device: torch.device
    ) -> None:
        self._folder, self._header, self._losses, self._device = folder, header, losses, device
        self._prefixes, self._keeper = Prefixes(), keeper
        self._splits = SplitWatch(header, roster)
        self._alarms = Alarms(header)
        self._last_fed = 0
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tapreport-writer", daemon=True)
        self._thread.start()

    def submit(self, frame: Frame) -> None:
        parcels = [parcel for parcel in (frame.numbers, frame.vectors) if parcel]
        self._jobs.put(partial(self._handle, partial(self._write, frame), frame.step, LOST_STEP, parcels))

    def submit_aside(self, step: int, entry: Entry, numbers: Parcel) -> None:
        write = partial(self._write_aside, step, entry, numbers)
        self._jobs.put(partial(self._handle, write, step, LOST_AUDIT, [numbers]))

    def submit_line(self, step: int, make: Callable[[], bytes], lost: str) -> None:
        self._jobs.put(partial(self._handle, lambda: self._write_after(step, make()), step, lost, []))

    def drain(self) -> None:
        done = threading.Event()
        self._jobs.put(done.set)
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
                job()
                del job  # it may hold device memory
            self._write_losses()
        self._write_losses()
        self._folder.close()

    def _handle(self, write: Callable[[], None], step: int, lost: str, parcels: list[Parcel]) -> None:
        try:
            while not all(parcel.arrived() for parcel in parcels):
                time.sleep(_POLL_SECONDS)
            write()
        except Exception as error:
            self._losses.add(step, lost, error)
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
            got = frame.numbers.arrays()
            step, keys = assemble(frame, got, self._prefixes)
            self._last_fed = frame.step
            step = replace(step, audit=self._keeper.step(step, frame.batch, frame.entry, got, keys, self._prefixes))
            alarm = self._alarms.raised(step)
            split_rows = self._splits.new_splits(frame, step)
        if alarm or split_rows:
            self._folder.mark_fault()
        self._write_losses()  # before their step, where a reader that stops at it has seen them
        dump = None
        try:
            dump = self._dump(frame, step, split_rows)
        except Exception as error:
            self._losses.add(frame.step, LOST_DUMP, error)
        self._folder.write((replace(step, dump=dump) if dump else step).encode())

    def _write_aside(self, step: int, entry: Entry, numbers: Parcel) -> None:
        audit = self._keeper.aside(step, entry, numbers.arrays())
        self._write_after(step, audit.encode())
        if audit.has_fault:
            self._folder.mark_fault()

    def _write_after(self, step: int, line: bytes) -> None:
        if self._folder.needs_segment():
            self._folder.open_segment(step + 1, self._prefixes.snapshot())
        self._folder.write(line)

    def _dump(self, frame: Frame, step: Step, split_rows: list[int]) -> str | None:
        held = frame.plan.held
        if not len(held):
            return None
        split = np.isin(held, split_rows if self._splits.may_dump else [])
        chosen = frame.plan.ordered | split
        if not chosen.any():
            return None
        if frame.vectors is None:
            raise MemoryError("the ring of vectors was full")
        vectors = frame.vectors.tensors()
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
                self._folder.write_loss(loss)
            except OSError:
                self._losses.keep(loss)
