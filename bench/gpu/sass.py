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
    """Both sides of every branch are counted, so these are upper bounds."""

    once: int
    per_turn: int  # of all its innermost loops
    loops: int
    spills: bool


@cache
def count_instructions(cubin: bytes) -> Instructions:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output([_TOOLS / "cuobjdump", "-sass", file.name], text=True, env={"PATH": str(_TOOLS)})
    code = [(int(at, 16), line) for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)]
    end = max(at for at, line in code if line.strip().endswith("EXIT"))  # padding and rare subroutines follow
    jumps = [(at, re.search(r"BRA.*0x([0-9a-f]+)", line)) for at, line in code if at <= end]
    loops = [(int(jump[1], 16), at) for at, jump in jumps if jump and int(jump[1], 16) < at]
    innermost = [loop for loop in loops if not any(o != loop and loop[0] <= o[0] and o[1] <= loop[1] for o in loops)]
    looped = sum(any(first <= at <= last for first, last in innermost) for at, _ in code)
    spills = any(re.search(r"\b(LDL|STL)", line) for _, line in code)
    return Instructions(sum(at <= end for at, _ in code) - looped, looped, len(innermost), spills)
