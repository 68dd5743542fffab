"""Counts the instructions that one thread of a compiled kernel issues."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton

_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


class Instructions(NamedTuple):
    """Both sides of a branch are counted, so these are upper bounds."""

    once: int
    per_turn: int  # of all its innermost loops
    spills: bool


@cache
def count_instructions(cubin: bytes, usual_loops: int) -> Instructions:
    """Loops after the first `usual_loops` are for rare rows, and the branches that hold them are left out."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output([_TOOLS / "cuobjdump", "-sass", file.name], text=True, env={"PATH": str(_TOOLS)})
    code = [(int(at, 16), line) for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)]
    end = max(at for at, line in code if line.strip().endswith("EXIT"))  # padding and rare subroutines follow
    jumps = [(at, re.search(r"BRA.*0x([0-9a-f]+)", line)) for at, line in code if at <= end]
    spans = [(at, int(jump[1], 16)) for at, jump in jumps if jump]
    loops = [(to, at) for at, to in spans if to < at]
    innermost = [loop for loop in loops if not any(other != loop and _holds(loop, other) for other in loops)]
    usual, rare = innermost[:usual_loops], innermost[usual_loops:]
    skipped = [s for s in spans if any(_holds(s, loop) for loop in rare) and not any(_holds(s, loop) for loop in usual)]
    if len(usual) < usual_loops or not all(any(_holds(span, loop) for span in skipped) for loop in rare):
        raise RuntimeError(f"a kernel has other loops than the {usual_loops} that this count expects")
    issued = [at for at, _ in code if at <= end and not any(first < at < to for first, to in skipped)]
    looped = sum(any(first <= at <= last for first, last in usual) for at in issued)
    return Instructions(len(issued) - looped, looped, any(re.search(r"\b(LDL|STL)", line) for _, line in code))


def _holds(outer: tuple[int, int], inner: tuple[int, int]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
