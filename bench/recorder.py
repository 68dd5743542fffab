"""What recording costs, on the CPU rig. Each line is measured in one process, by `bench.steps`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fixtures import rig


def measure(name: str, *arguments: object, path: Path | None = None) -> dict[str, Any]:
    environment = rig.environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    if path:
        environment["BENCH_PATH"] = str(path)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bench.steps", name, folder, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        result: dict[str, Any] = json.loads((Path(folder) / "result.json").read_text())
    return result


def row(what: str, measured: str, target: str = "") -> None:
    print(f"{what:<72} {measured:<28} {target}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150, help="decode steps for each engine")
    parser.add_argument("--msprobe", type=Path, help="a folder that mindstudio-probe is installed in")
    options = parser.parse_args()

    levels = measure("levels", options.rounds)
    row("Decode step, SmolLM2-135M, batch 8, tap off", f"{levels['step_ms']:.0f} ms")
    for level, target in (("control", ""), ("light", "1.02x"), ("ops", "1.05x"), ("deep", "1.10x")):
        row(f"  {level} over off", "{:.3f}x ({:.3f} to {:.3f})".format(*levels[level]), target)
    for layers in (4, 32):
        ops = measure("ops", layers)
        row(f"Ops and launches that light adds, {layers} layers", f"{ops['usual']} (at most {ops['most']})", "40")
    thread, writer = measure("thread", "off"), measure("thread", "on")
    row("The tap on the engine's thread, kernels aside, batch 64, 32 layers", f"{thread['ms']:.2f} ms", "0.5 ms")
    row("  and on the writer's", f"{writer['writer_ms']:.2f} ms")
    for rival in ("DebugMode", "msprobe"):
        if rival == "msprobe" and not options.msprobe:
            row("Time that deep adds, over what msprobe adds", "not run: no --msprobe")
            continue
        added = measure("rival", rival, max(options.rounds // 5, 5), path=options.msprobe)
        ratio = f"{added['deep_ms'] / added['rival_ms']:.3f} ({added['deep_ms']:.1f} of {added['rival_ms']:.0f} ms)"
        row(f"Time that deep adds, over what {rival} adds", ratio, "0.2")


if __name__ == "__main__":
    main()
