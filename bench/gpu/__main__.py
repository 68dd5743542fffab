"""Prints the table of docs/performance.md. `--launches` adds each launch of one step."""

import argparse
from statistics import mean

import triton

from tapreport.selftest.shapes import BATCHES, SHAPES

from .costs import Cost
from .steps import StepCosts

_STEPS = 16
_COLUMNS = "Model", "Batch", "Launches", "MB read", "MB to the host", "Instructions an element", "Computed ms", "Target"


def _row(steps: list[list[Cost]], target_ms: float) -> list[str]:
    def total(name: str) -> float:
        return mean(sum(getattr(cost, name) for cost in costs) for costs in steps)

    hashing = [cost for costs in steps for cost in costs if cost.name == "fingerprint_rows"]
    per_fingerprinted = sum(cost.instructions for cost in hashing) / sum(cost.elements for cost in hashing)
    ms = 1000 * total("seconds")
    return [
        f"{mean(map(len, steps)):.0f}",
        f"{total('bytes_read') / 1e6:.0f}",
        f"{total('bytes_to_host') / 1e6:.2f}",
        f"{total('instructions') / total('elements'):.0f} ({per_fingerprinted:.0f} in fingerprints)",
        f"{ms:.3f}",
        f"{target_ms}" if ms <= target_ms else f"{target_ms}: **missed**",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", action="store_true")
    shows_launches, costs = parser.parse_args().launches, StepCosts()
    print(f"Computed, not measured: `light` on an H100, from sm_90 code by Triton {triton.__version__}.\n")
    print("|", " | ".join(_COLUMNS), f"|\n|{'---|' * len(_COLUMNS)}")
    for shape in SHAPES:
        for batch in BATCHES:
            steps = costs.of(shape, batch, _STEPS)
            print("|", " | ".join([shape.name, str(batch), *_row(steps, shape.target_ms(batch))]), "|", flush=True)
            for cost in steps[-1] if shows_launches else ():
                each = f"{cost.instructions / cost.elements:6.1f} an element" if cost.elements else ""
                print(f"    {cost.name:28} {1e6 * cost.seconds:6.1f} us {cost.bytes_read / 1e6:7.1f} MB {each}")
    if costs.late_compilations:
        raise SystemExit(f"{costs.late_compilations} kernels were compiled after warm-up")


if __name__ == "__main__":
    main()
