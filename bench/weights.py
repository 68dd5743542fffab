"""The weights commands against the scripts that people write, each as a whole process, on bf16 in page cache.

    python -m bench.weights [--gb 2] [--runs 3]

It needs safetensors and lovely-tensors, and twice `--gb` of disk.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from .page_cache import warm

TARGET_RATIO, TARGET_MB = 10, 300
# pip compiles what it installs, as it did the baselines' libraries. In a checkout, the first run has to.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

# In a process of its own, as a child's peak memory starts from its parent's. A quarter of the bytes are one tensor.
MAKE = """
import sys, torch
from safetensors.torch import save_file
torch.manual_seed(0)
rows = int(float(sys.argv[2]) * 1e9) // (2 * 4096)
def weights(rows):
    return torch.empty(rows, 4096, dtype=torch.bfloat16).normal_(std=0.02)
tensors = {"embed.weight": weights(rows // 4)}
for layer in range(24):
    tensors |= {f"layers.{layer}.weight": weights(rows // 32), f"layers.{layer}.norm.weight": 1 + weights(1)[0]}
save_file(tensors, sys.argv[1])
"""
ISFINITE = """
import sys, torch
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as file:
    assert all(torch.isfinite(file.get_tensor(name)).all() for name in file.keys())
"""
# It gives the same answers: how many elements differ, and by how much.
COMPARE = """
import sys, torch
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as a, safe_open(sys.argv[2], "pt") as b:
    for name in a.keys():
        for x, y in zip(a.get_tensor(name).flatten().split(1 << 24), b.get_tensor(name).flatten().split(1 << 24)):
            assert (int((x != y).sum()), float((x.float() - y.float()).abs().max())) == (0, 0)
"""
EQUAL = """
import sys, torch
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as a, safe_open(sys.argv[2], "pt") as b:
    assert all(torch.equal(a.get_tensor(name), b.get_tensor(name)) for name in a.keys())
"""
LOVELY = """
import sys, lovely_tensors
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as file:
    for name in file.keys():
        print(name, lovely_tensors.lovely(file.get_tensor(name)))
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu: float
    megabytes: float


def measure(*args: str) -> Cost:
    warm(args[2:])
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *args], stdout=subprocess.DEVNULL, env=ENVIRONMENT) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed: python {' '.join(args)}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def race(command: list[str], script: str, paths: list[str], runs: int) -> list[Cost]:
    """The median time and highest peak of ours, the baseline and `import torch` alone, from runs that alternate."""
    ours, theirs = ["-m", "tapreport.analyze", "weights", *command, *paths], ["-c", script, *paths]
    measure(*ours)
    rounds = [(measure(*ours), measure(*theirs), measure("-c", "import torch")) for _ in range(runs)]
    return [
        Cost(
            statistics.median(cost.seconds for cost in costs),
            statistics.median(cost.cpu for cost in costs),
            max(cost.megabytes for cost in costs),
        )
        for costs in zip(*rounds, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        a, b = (str(Path(folder, name)) for name in ("a.safetensors", "b.safetensors"))
        measure("-c", MAKE, a, str(options.gb))
        shutil.copy(a, b)
        os.sync()  # or the first runs share the cores with write-back
        print(f"{Path(a).stat().st_size / 1e9:.2f} GB of bf16, {os.cpu_count()} cores, median of {options.runs}\n")
        print(
            "| Command | Time | Peak | Baseline | Time | Peak | `import torch` | Ratio | Target |\n" + "|---" * 9 + "|"
        )
        for command, baseline, script, paths in (
            ("verify --scan-finite", "safetensors `get_tensor`, `isfinite`", ISFINITE, [a]),
            ("diff", "chunked torch compare", COMPARE, [a, b]),
            ("scan", "lovely-tensors", LOVELY, [a]),
            ("diff", "`torch.equal`, which says only yes or no", EQUAL, [a, b]),
        ):
            ours, theirs, imports = race(command.split(), script, paths, options.runs)
            ratio = theirs.seconds / ours.seconds
            met = "met" if ratio >= TARGET_RATIO and ours.megabytes < TARGET_MB else "MISSED"
            target = "none" if script is EQUAL else f"{TARGET_RATIO}x, {TARGET_MB} MB: {met}"
            costs = [f"{cost.seconds:.2f} s | {cost.megabytes:,.0f} MB" for cost in (ours, theirs)]
            faster = f"{ratio:.1f}x ({theirs.cpu / ours.cpu:.1f}x CPU)"
            share = f"{imports.seconds / theirs.seconds:.0%}"
            cells = [f"`{command}`", costs[0], baseline, costs[1], share, faster, target]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
