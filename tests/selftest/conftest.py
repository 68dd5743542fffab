from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tapreport.selftest.runtime import CpuRuntime, CudaRuntime


class QueuedCpu(CudaRuntime):
    """The CUDA runtime on CPU tensors, with a simulated queue that makes progress only in a sync."""

    upload, capture = CpuRuntime.upload, CpuRuntime.capture

    def __init__(self, monkeypatch):
        self.queued = self.done = 0  # in cycles, a million of which take a millisecond
        self.sync_mode, self.free = "default", 80 << 30
        stand_ins = {
            "set_device": lambda device: None,
            "Stream": nullcontext,
            "Event": self._event,
            "_sleep": self._sleep,
            "synchronize": self._synchronize,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
            "empty_cache": lambda: None,
            "mem_get_info": lambda: (self.free, 80 << 30),
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", None)
        monkeypatch.setattr("tapreport.selftest.runtime._EVICTION_BYTES", 1024)
        super().__init__(torch.device("cpu"))

    def read_on_host(self):
        """As `Tensor.item` on a GPU."""
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self._synchronize()

    def _sleep(self, cycles):
        self.queued += cycles

    def _synchronize(self):
        self.done = self.queued

    def _event(self, enable_timing):
        event = SimpleNamespace(query=lambda: self.done >= event.at, elapsed_time=lambda end: (end.at - event.at) / 1e6)
        event.record = lambda: setattr(event, "at", self.queued)
        return event


@pytest.fixture(autouse=True)
def one_thread():
    """As in the command's own processes. On tensors this small, threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def gpu(monkeypatch):
    return QueuedCpu(monkeypatch)
