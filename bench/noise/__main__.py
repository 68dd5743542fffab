"""Prints the tables of docs/noise.md, and the healthy figures of tap/noise/limits.py.

It exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from fixtures.engines import Engines

from .margins import watching
from .recordings import LEVELS
from .setups import AGAINST, DTYPES, MODELS, Setup
from .verdicts import alerted

_PROMPTS = 150
_COLUMNS = (
    "Model",
    "Level",
    "Against",
    "Healthy rows",
    "Faults",
    "Unexplained",
    "Damaged requests",
    "Clean",
    "Unexplained",
    "Right layer",
    "Smallest seen",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--keep", type=Path, help="a folder for the recordings, which a later run judges again")
    options, margins, met = parser.parse_args(), {}, True
    _print_row(*_COLUMNS)
    _print_row(*["---"] * len(_COLUMNS))
    with tempfile.TemporaryDirectory() as scratch, Engines(Path(scratch)) as engines:
        for model, dtype in product(options.models, options.dtypes):
            setup, name = Setup.of(options.keep or Path(scratch), model, dtype, _PROMPTS), f"{model}, {dtype}"
            setup.record(engines)
            margins[name], its_met = _measure(setup, name)
            met &= its_met
    print()
    _print_row("Limit", *margins)
    _print_row(*["---"] * (1 + len(margins)))
    for limit in sorted({limit for own in margins.values() for limit in own}):
        _print_row(limit, *(f"{own[limit]:.2g}" for own in margins.values()))
    return int(not met)


def _measure(setup: Setup, name: str) -> tuple[dict[str, float], bool]:
    with watching() as margins:
        healthy = {way: setup.outcome("healthy", *way) for way in product(LEVELS, AGAINST)}
    met = True
    for level in LEVELS:
        if false_alerts := alerted(setup.recordings.tap("healthy", level)):
            print(f"{name}, {level}: false alerts for {false_alerts}", file=sys.stderr)
            met = False
    for way, outcome in healthy.items():
        damage, smallest = setup.damage("damaged", *way), setup.smallest_seen(*way)
        alarms = outcome.count("fault"), outcome.count("note")
        found = len(damage.victims), len(damage.clean), len(damage.unexplained), damage.placed
        _print_row(name, *way, f"{outcome.rows:,}", *alarms, *found, f"{smallest - 1:.0%}" if smallest else "none")
        met &= alarms <= (0, 1) and not damage.clean and damage.placed >= 0.9 * len(damage.victims)
    return margins, met


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    sys.exit(main())
