"""All that the self-test does differently on a GPU and on a CPU."""

import gc
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

Forward = Callable[[], Tensor]

_CALIBRATION_CYCLES = 20_000_000
_EVICTION_BYTES = 256 << 20


class Mark(Protocol):
    """A point in the device's queue. The names are those of a CUDA event."""

    def query(self) -> bool:
        """Whether the device has passed it."""

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds."""


class Runtime(Protocol):
    device: torch.device
    is_asynchronous: bool  # whether the host runs ahead of the device
    graphs: str  # what `capture` makes, in words

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Without waiting for the device."""

    def capture(self, forward: Forward) -> Forward:
        """Returns a replay, which works on the same buffers and returns the same tensor each time."""

    def synchronize(self) -> None: ...

    def keep_busy(self, seconds: float) -> None:
        """Queues so much work, and returns at once."""

    def mark(self) -> Mark: ...

    def forbid_syncs(self) -> AbstractContextManager[None]:
        """Within it, torch raises where it would wait for the device."""

    def evict_l2(self) -> None:
        """As a model's weights do between two steps."""

    def free_bytes(self) -> int: ...

    def compiled_kernels(self) -> int:
        """How many this process has compiled, or loaded from a compiler's cache."""


def runtime_for(device: torch.device) -> Runtime:
    return CudaRuntime(device) if device.type == "cuda" else CpuRuntime()


class CudaRuntime:
    is_asynchronous, graphs = True, "CUDA graphs"

    def __init__(self, device: torch.device) -> None:
        """`device` has an index. It becomes the current device, on which Triton launches."""
        torch.cuda.set_device(device)
        self.device, self._compiled = device, 0
        self._capture_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._evictor: Tensor | None = None
        self._cycles_per_second = max(self._measure_clock() for _ in range(3))  # the first also loads the kernel
        with suppress(Exception):  # the recorder says what is wrong with Triton
            from triton import knobs

            knobs.runtime.jit_post_compile_hook = self._count_kernel

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def capture(self, forward: Forward) -> Forward:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream):  # cuBLAS sets itself up for each stream, and not in a capture
            forward()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # freeing an earlier graph would break this capture
        try:
            with torch.cuda.graph(graph, stream=self._capture_stream):
                output = forward()
        finally:
            gc.enable()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def keep_busy(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * self._cycles_per_second))  # type: ignore[no-untyped-call]

    def mark(self) -> Mark:
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event  # type: ignore[no-any-return]

    @contextmanager
    def forbid_syncs(self) -> Iterator[None]:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def evict_l2(self) -> None:
        if self._evictor is None:
            self._evictor = torch.zeros(_EVICTION_BYTES // 4, dtype=torch.float32, device=self.device)
        self._evictor.sum()  # a write would leave lines for the next kernel to write back

    def free_bytes(self) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def compiled_kernels(self) -> int:
        return self._compiled

    def _count_kernel(self, **_: object) -> None:
        self._compiled += 1

    def _measure_clock(self) -> float:
        start = self.mark()
        torch.cuda._sleep(_CALIBRATION_CYCLES)  # type: ignore[no-untyped-call]
        end = self.mark()
        torch.cuda.synchronize()
        return _CALIBRATION_CYCLES * 1000 / start.elapsed_time(end)


class CpuRuntime:
    device, is_asynchronous, graphs = torch.device("cpu"), False, "replays of recorded ops"

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array, device=self.device)

    def capture(self, forward: Forward) -> Forward:
        with _RecordedOps() as ops:
            output = forward()

        def replay() -> Tensor:
            ops.replay()
            return output

        return replay

    def synchronize(self) -> None:
        pass

    def keep_busy(self, seconds: float) -> None:
        pass

    def mark(self) -> Mark:
        return _HostMark()

    def forbid_syncs(self) -> AbstractContextManager[None]:
        return nullcontext()

    def evict_l2(self) -> None:
        pass

    def free_bytes(self) -> int:
        """All of it: the large tensors are never written, and so take none."""
        gc.collect()
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def compiled_kernels(self) -> int:
        modules = [module for name, module in sys.modules.items() if name.startswith("tapreport.tap.kernels.")]
        values = [value for module in modules for value in vars(module).values()]
        return sum(len(value.signatures) for value in values if type(value).__name__ == "CPUDispatcher")  # numba's


class _HostMark:
    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "_HostMark") -> float:
        return (end_event.time - self.time) * 1000


class _RecordedOps(TorchFunctionMode):
    """Stands in for a graph: a replay runs none of the model's Python, and every tensor keeps its address."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any], Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self) -> None:
        for func, args, kwargs, recorded in self._calls:
            result = func(*args, **kwargs)
            for old, new in zip(recorded, result, strict=True) if isinstance(result, tuple) else [(recorded, result)]:
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
