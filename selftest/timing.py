"""Times the tap's part of a decode step on the device, beside a plain copy of as many bytes."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import torch

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.tap.settings import Settings

from .outcomes import Outcome, StepTiming, attempt, is_out_of_memory
from .runtime import Runtime
from .shapes import BATCHES, CONTEXT, MOST_CACHE_BYTES, SHAPES, DecodeSteps, ModelShape

_GPU_SECONDS, _CPU_SECONDS = 50.0, 4.0  # after so long, no further shape is begun
_SAMPLES, _SAMPLING_SECONDS = 15, 0.5  # the second ends a slow measurement early
_FIRST_BUSY_SECONDS, _LONGEST_BUSY_SECONDS = 0.01, 0.5
_COPY_BYTES = 256 << 20  # a longer copy is made in pieces
_OTHER_BYTES = 1 << 30  # for the recorder's buffers, the copy's, and evicting the L2 cache
_BYTES_PER_LOGIT = 16  # raw, processed, and what making them takes


def time_shapes(runtime: Runtime, folder: Path) -> Iterator[Outcome]:
    seconds = _GPU_SECONDS if runtime.is_asynchronous else _CPU_SECONDS
    deadline = time.monotonic() + seconds
    for number, (batch, shape) in enumerate(product(BATCHES, SHAPES)):
        name = f"timing: {shape.name}, batch {batch}"
        if time.monotonic() > deadline:
            yield Coverage(name, False, reason=f"the {seconds:.0f} s for timings were used up")
        else:
            yield from attempt(name, partial(_check_shape, runtime, shape, batch, folder / f"timing-{number}", name))


def _check_shape(runtime: Runtime, shape: ModelShape, batch: int, folder: Path, name: str) -> Iterator[Outcome]:
    free, others = runtime.free_bytes(), _OTHER_BYTES + _BYTES_PER_LOGIT * batch * shape.vocab_size
    if free < (needed := shape.least_cache_bytes(batch) + others):
        yield Coverage(name, False, reason=f"it needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free")
        return
    try:
        timing = _time_shape(runtime, shape, batch, folder, min((free - others) // 2, MOST_CACHE_BYTES))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        yield Coverage(name, False, reason="too little memory is free")
        return
    if timing is None:
        yield Coverage(name, False, reason="the host could not get ahead of the device")
        return
    yield timing
    yield Coverage(name, True, timing.steps, detail=f"the median of {timing.steps} decode steps")
    if timing.target_ms is not None and timing.device_ms > timing.target_ms:
        message = (
            f"The tap takes {timing.device_ms:.3f} ms of a step, and its target on an H100 is {timing.target_ms} ms."
        )
        yield Finding("target_missed", "note", f"slower than the target: {shape.name}, batch {batch}", message)


def _time_shape(runtime: Runtime, shape: ModelShape, batch: int, folder: Path, cache_bytes: int) -> StepTiming | None:
    with DecodeSteps(shape, batch, runtime.device, folder, cache_bytes=cache_bytes) as steps:

        def prepare() -> None:
            steps.recorder.drain()  # a step that finds the ring full does less
            steps.prepare()

        size = _bytes_of_step(steps, shape, batch)
        step_times = _measure(runtime, steps.step, prepare)
    copy_times = _measure(runtime, _copier(size, runtime.device), lambda: None)
    if not step_times or not copy_times:
        return None
    (device_ms, host_ms), (copy_ms, _) = (
        [round(median(column), 4) for column in zip(*times, strict=True)] for times in (step_times, copy_times)
    )
    target_ms = shape.target_ms(batch) if runtime.is_asynchronous else None
    return StepTiming(shape.name, batch, device_ms, host_ms, size, copy_ms, target_ms, len(step_times))


def _bytes_of_step(steps: DecodeSteps, shape: ModelShape, batch: int) -> int:
    """Runs a step, which also warms it up. Each byte that the tap must see counts once."""
    steps.prepare()
    steps.step()
    row = shape.layers_per_group * shape.page_bytes // shape.block_size
    state = 2 * shape.conv_window[0] * shape.conv_window[1] + 4 * shape.state_elements
    states = 2 * shape.recurrent_groups * shape.layers_per_group * state  # before and after the forward pass
    budget = Settings().audit_bytes("cuda") // (2 if states else 1)  # cache rows and states share it
    audited = min(budget, batch * CONTEXT * row) + min(budget, batch * states)
    return audited + batch * (row + 2 * shape.hidden_size + (2 + 4) * shape.vocab_size)


def _copier(size: int, device: torch.device) -> Callable[[], None]:
    source, target = torch.ones(2, min(size, _COPY_BYTES), dtype=torch.uint8, device=device)

    def copy() -> None:
        for start in range(0, size, _COPY_BYTES):
            target[: size - start].copy_(source[: size - start])

    return copy


def _measure(runtime: Runtime, work: Callable[[], None], prepare: Callable[[], None]) -> list[tuple[float, float]]:
    """The device's and the host's milliseconds. The device starts once all is queued, so it never waits."""
    times: list[tuple[float, float]] = []
    busy, deadline = _FIRST_BUSY_SECONDS, time.monotonic() + _SAMPLING_SECONDS
    while len(times) < _SAMPLES and busy <= _LONGEST_BUSY_SECONDS and (len(times) < 3 or time.monotonic() < deadline):
        prepare()
        runtime.keep_busy(busy)
        runtime.evict_l2()
        start, began = runtime.mark(), time.perf_counter()
        work()
        host_ms, end = (time.perf_counter() - began) * 1000, runtime.mark()
        was_late = runtime.is_asynchronous and start.query()
        runtime.synchronize()
        if was_late:
            busy *= 2
        else:
            times.append((start.elapsed_time(end), host_ms))
    return times
