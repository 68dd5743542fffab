"""`python -m bench.report [--baseline DIR]`: the report's speed and memory, as whole processes on files in page cache.

DIR holds glm53_tap_report.py, the script that tapreport replaces, and make_glm53_tap.py, which writes its taps.
The commands take turns, and each figure is a median. The long taps need 10 GB of temporary disk.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tapreport import analyze, tap

from .page_cache import warm
from .synthetic import Shape, write_tap

STEPS = 1000
RANGE = ("--steps", "500-520")
MOST_MB, MOST_PAGE_MB = 200, 5
# A child's peak memory starts from its parent's, so each command is started by a process that holds nothing.
_LAUNCHER = """
import os, sys
pid = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
_, status, used = os.wait4(pid, 0)
print(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)
"""


@dataclass
class Command:
    name: str
    args: list[str]
    shows: str  # in its output, or it did not do the work
    target: int | None = None  # times faster than the baseline
    runs: list[tuple[float, float, float]] = field(default_factory=list)  # wall, CPU, MB

    def run(self) -> None:
        warm(self.args)
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-IS", "-c", _LAUNCHER, *self.args], capture_output=True, text=True)
        wall = time.perf_counter() - started
        code, cpu, kilobytes = done.stderr.splitlines()[-1].split()
        if code not in ("0", "1") or self.shows not in done.stdout:
            raise SystemExit(f"{self.name} did not show {self.shows!r}:\n{done.stdout[:2000]}{done.stderr}")
        self.runs.append((wall, float(cpu), int(kilobytes) * 1024 / 1e6))

    @property
    def medians(self) -> list[float]:
        return [statistics.median(column) for column in zip(*self.runs, strict=True)]


def _report(name: str, folder: Path, shows: str, target: int | None, *flags: str) -> Command:
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    args = ["-m", "tapreport.analyze", str(folder), *flags]
    return Command(" ".join([f"{name} ({size:,.0f} MB)", *flags[:2]]), args, shows, target)


def _glm53(baseline: Path, folder: Path, steps: int) -> str:
    """Writes the tap, and returns what a report on it must say."""
    maker = [sys.executable, str(baseline / "make_glm53_tap.py"), str(folder), "--steps", str(steps)]
    split = json.loads(subprocess.run(maker, check=True, capture_output=True).stdout)["pair_split"]
    return f"split at {split['checkpoint']}    step {split['step']}"


def _native(folder: Path, shape: Shape) -> str:
    write_tap(folder, shape)
    return f"split at {shape.split_checkpoint}    step {shape.split_step}"


def _print_row(command: Command, baseline: Command | None) -> None:
    wall, cpu, megabytes = command.medians
    faster = target = ""
    if command.target and baseline:
        ratio = baseline.medians[0] / wall
        faster = f"{ratio:.1f}x ({baseline.medians[1] / cpu:.1f}x CPU)"
        target = f"{command.target}x {'met' if ratio >= command.target else 'MISSED'}, "
    if command is not baseline:
        target += f"{MOST_MB} MB {'met' if megabytes < MOST_MB else 'MISSED'}"
    print(f"| {command.name} | {wall:.2f} | {cpu:.2f} | {megabytes:,.0f} | {faster} | {target} |", flush=True)


def _speed(work: Path, scripts: Path | None, rounds: int) -> None:
    commands, baseline = [], None
    if scripts:
        shows = _glm53(scripts, work / "glm53", STEPS)
        baseline = Command("baseline script", [str(scripts / "glm53_tap_report.py"), str(work / "glm53")], "SPLIT")
        commands += [baseline, _report("glm53", work / "glm53", shows, 3)]
        commands += [_report("glm53", work / "glm53", "steps 1-499", 15, *RANGE)]
    shows = _native(work / "own", Shape(STEPS))
    commands += [_report("own format", work / "own", shows, 6)]
    commands += [_report("own format", work / "own", "steps 1-499", 15, *RANGE)]
    os.sync()  # or writing the taps back to disk competes with the first round
    for _ in range(rounds):
        for command in commands:
            command.run()
    for command in commands:
        _print_row(command, baseline)


def _long(work: Path, scripts: Path | None) -> None:
    """One at a time, to spare the disk."""
    folder = work / "long"
    for name in ["glm53"] * bool(scripts) + ["own format"]:
        steps = 10 * STEPS
        shows = _glm53(scripts, folder, steps) if scripts and name == "glm53" else _native(folder, Shape(steps))
        for command in (_report(name, folder, shows, None), _report(name, folder, "steps 1-499", None, *RANGE)):
            command.run()
            _print_row(command, None)
        shutil.rmtree(folder)


def _page(work: Path) -> None:
    folder, page = work / "page", work / "page.html"
    shows = _native(folder, Shape(100 * STEPS, ranks=2, layers=2, requests=4))
    command = _report("100,000 steps", folder, shows, None, "--html", str(page))
    command.run()
    size = page.stat().st_size / 1e6
    target = f"{MOST_PAGE_MB} MB {'met' if size < MOST_PAGE_MB else 'MISSED'}"
    command.name = f"{command.name.partition(' --')[0]} as a page of {size:.2f} MB ({target})"
    _print_row(command, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="without it there are no ratios")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="leave out the long taps")
    args = parser.parse_args()
    scripts = args.baseline.parent if args.baseline and args.baseline.is_file() else args.baseline
    if scripts and not all((scripts / name).is_file() for name in ("glm53_tap_report.py", "make_glm53_tap.py")):
        parser.error(f"{scripts} does not hold glm53_tap_report.py and make_glm53_tap.py")
    for package in (analyze, tap):  # as installing them does
        compileall.compile_dir(package.__path__[0], quiet=1)
    print("| Report on | Seconds | CPU seconds | Peak MB | Faster | Target |\n|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="tapreport-bench-") as work:
        _speed(Path(work), scripts, args.rounds)
    if not args.quick:
        with tempfile.TemporaryDirectory(prefix="tapreport-bench-") as work:
            _long(Path(work), scripts)
            _page(Path(work))


if __name__ == "__main__":
    main()
