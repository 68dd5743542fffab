"""What the recorder and the report cost at a GPU server's scale: 80 layers, and a step every 15 ms of real time.

`python -m bench.load [CASE ...]` runs the cases whose names contain a CASE, each in a process of its own.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import torch

from fixtures.meter import writer_seconds
from fixtures.simulated import BLOCK, STEP_SECONDS, Shape, SimulatedServer

STEPS = 1000
_OUTPUT = 500
_BUDGET = 4096 << 20

Refill = Callable[[], None]
Traffic = Callable[[SimulatedServer], Refill]


def chat(batch: int, server: SimulatedServer) -> Refill:
    """Prompts of 1,000 tokens that share nothing, and 500 tokens out. Requests end one by one."""
    for _ in range(batch):
        server.submit(
            server.words(1000 + int(server.rng.integers(BLOCK))), int(server.rng.integers(_OUTPUT)) + batch // 8
        )
    server.fill()

    def refill() -> None:
        for _ in range(batch - server.unfinished):
            server.submit(server.words(1000), _OUTPUT)

    return refill


def long_contexts(server: SimulatedServer) -> Refill:
    """256 requests of 32,000 tokens, of which they share 31,000."""
    shared = server.words(31_000)

    def refill(life: int = 0) -> None:
        for _ in range(256 - server.unfinished):
            server.submit(np.append(shared, server.words(1000)), int(server.rng.integers(life)) + 50 if life else 2000)

    refill(2000)
    server.fill()
    return refill


def rollouts(server: SimulatedServer) -> Refill:
    """RL at batch 256: eight samples of each prompt, after a system prompt of 2,000 tokens."""
    system = server.words(2000)

    def refill() -> None:
        while server.unfinished <= 248:
            prompt = np.append(system, server.words(int(server.rng.integers(100, 500))))
            for _ in range(8):
                server.submit(prompt, int(server.rng.integers(50, 600)))

    refill()
    server.fill()
    return refill


def wide_fault(server: SimulatedServer) -> Refill:
    """At batch 256, every request has a wrong slot and a NaN in every step, and one cache row in 16 changes."""
    refill = chat(256, server)
    server.tamper = lambda arrays: arrays.update(slots=np.roll(arrays["slots"], 1))
    server.device.spoil = lambda raw: raw["nonfinite"][:, 40:].fill(1)
    server.device.damage = lambda slots, hashes: np.add(
        hashes[:, 40], (slots % BLOCK == 3) * server.steps, hashes[:, 40]
    )
    return refill


@dataclass(frozen=True)
class Case:
    name: str
    level: str
    traffic: Traffic
    rank: int = 0
    steps: int = STEPS
    is_healthy: bool = True
    paced: bool = True  # or else each step waits for the writer


_TRAFFIC: dict[str, Traffic] = {f"batch {batch}": partial(chat, batch) for batch in (64, 256, 1024)}
_TRAFFIC |= {"256 x 32k": long_contexts, "RL": rollouts}
CASES = [
    *(Case(f"guard, {name}", "guard", traffic) for name, traffic in _TRAFFIC.items()),
    *(Case(f"guard, {name}, rank 1", "guard", _TRAFFIC[name], rank=1) for name in ("batch 64", "batch 256")),
    Case("guard, a wide fault", "guard", wide_fault, is_healthy=False),
    *(Case(f"light, {name}", "light", _TRAFFIC[name]) for name in ("batch 256", "256 x 32k", "RL")),
    *(Case(f"{level}, RL, ten times", level, rollouts, steps=10 * STEPS, paced=False) for level in ("guard", "light")),
]
_COLUMNS = (
    "Case",
    "Bytes a step",
    "Of the target",
    "Engine ms",
    "Longest ms",
    "Writer ms",
    "Dropped",
    "Hours in 4 GB",
    "Report s/s",
)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _report(folder: Path, is_healthy: bool) -> tuple[float, int]:
    """The whole process's CPU seconds, and how many steps it says were lost."""
    command, before = [sys.executable, "-m", "tapreport.analyze", str(folder)], os.times()
    code = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    if code not in ((0, 3) if is_healthy else (1,)):
        raise SystemExit(f"the report ended with {code}")
    lines = (line for path in folder.glob("*.jsonl") for line in path.open("rb") if line.startswith(b'{"err"'))
    return seconds, sum(error["count"] for error in map(orjson.loads, lines) if error["lost"] == "the whole step")


def measure(case: Case) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder, shape = Path(name), Shape(rank=case.rank, ranks=1 + case.rank)
        server = SimulatedServer(folder, case.level, shape, max_bytes=1 << 40)
        refill = case.traffic(server)
        gc.freeze()  # as vLLM does once it has started
        server.recorder.drain()
        before = _size(folder), writer_seconds(server.recorder), server.generated, server.uncached
        costs, due = [], time.perf_counter()
        for _ in range(case.steps):
            refill()
            start = server.watch.cpu - server.device.watch.cpu, server.watch.wall - server.device.watch.wall
            server.step()
            cpu, wall = server.watch.cpu - server.device.watch.cpu, server.watch.wall - server.device.watch.wall
            costs.append((cpu - start[0], (wall - start[1]) * (not server.admitted)))
            due += STEP_SECONDS
            time.sleep(max(due - time.perf_counter(), 0)) if case.paced else server.recorder.drain()
        server.recorder.drain()
        after = _size(folder), writer_seconds(server.recorder), server.generated, server.uncached
        size, writing, generated, uncached = np.subtract(after, before) / case.steps
        server.recorder.close()
        seconds, dropped = _report(folder, case.is_healthy)
    target = (32 * generated + 4 * uncached) / (4 if case.rank else 1)
    engine, stalls = np.array(costs).T * 1000
    cells = [
        case.name,
        f"{size:,.0f}",
        f"{size / target:.0%}" if case.level == "guard" and case.is_healthy else "",
        f"{engine.mean():.2f}",
    ]
    cells += [
        f"{stalls.max():.1f}",
        f"{writing * 1000:.2f}",
        str(dropped),
        f"{_BUDGET / size * STEP_SECONDS / 3600:.3g}",
    ]
    cells.append("" if case.rank else f"{seconds / (server.steps * STEP_SECONDS):.2f}")
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|", flush=True)
    for case in CASES:
        if any(word in case.name for word in sys.argv[1:] or [""]):
            child = multiprocessing.get_context("fork").Process(target=measure, args=(case,))
            child.start()
            child.join()
            if child.exitcode:
                raise SystemExit(child.exitcode)


if __name__ == "__main__":
    main()
