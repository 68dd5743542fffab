"""The work in each launch, and the time that it implies on an H100 SXM at its data sheet's rates."""

import math
from typing import Any, NamedTuple

from fixtures.offline_gpu import Launch
from tapreport.tap.kernels.gpu.logits import SCORE_PART
from tapreport.tap.kernels.gpu.rows import LANES, PART

from .sass import count_instructions

CLOCK = 1.98e9
INSTRUCTIONS_PER_SECOND = 132 * 128 * CLOCK  # each multiprocessor issues four warps' in a cycle
BYTES_PER_SECOND = 3.35e12
HOST_BYTES_PER_SECOND = 50e9  # PCIe 5
SECONDS_PER_LAUNCH = 2e-6  # assumed: the gap between two kernels of one stream
_SECTOR = 32  # bytes, the least that memory delivers


class Cost(NamedTuple):
    name: str
    bytes_read: int = 0
    elements: int = 0
    instructions: int = 0
    longest_thread: int = 0  # instructions, of which one is issued in a cycle at best
    bytes_to_host: int = 0

    @property
    def seconds(self) -> float:
        bounds = self.bytes_read / BYTES_PER_SECOND, self.instructions / INSTRUCTIONS_PER_SECOND
        work = max(*bounds, self.longest_thread / CLOCK, self.bytes_to_host / HOST_BYTES_PER_SECOND)
        return SECONDS_PER_LAUNCH + work


class _Work(NamedTuple):
    rows: int
    width: int
    turns: list[int]  # of the kernel's loops, in each program that takes a part of a row
    loops: int = 1
    is_strided: bool = False


def cost_of(launch: Launch) -> Cost:
    """For a decode step, in which every program has a row to take."""
    compiled, arguments = launch.compiled, launch.arguments
    work = _work(compiled.name, launch.grid, arguments)
    counted = count_instructions(compiled.asm["cubin"], work.loops)
    if counted.spills:
        raise RuntimeError(f"{compiled.name} spills registers, which this model leaves out")
    threads = [counted.once + turns * counted.per_turn for turns in work.turns]
    size = _SECTOR if work.is_strided else arguments["WORD"].primitive_bitwidth // 8 if "WORD" in arguments else 4
    elements, instructions = work.rows * work.width, launch.grid[0] * sum(threads) * 32 * compiled.metadata.num_warps
    return Cost(compiled.name, elements * size, elements, instructions, max(threads))


def _work(name: str, grid: tuple[int, ...], arguments: dict[str, Any]) -> _Work:
    rows, width, vector = grid[0], arguments.get("width", 0), arguments.get("VECTOR", 0)
    is_strided = arguments.get("inner_stride", 1) > 1
    match name:
        case "fingerprint_rows":
            return _Work(rows, width, _turns(width, arguments["part"], arguments["LANES"] * vector), 1, is_strided)
        case "reduce_rows":
            turns = _turns(width, arguments["part"], arguments["ROW_LANES"] * vector)
            return _Work(arguments["count"], width, turns, 1, is_strided)
        case "find_maxima":
            return _Work(rows, width, _turns(width, PART, 4 * LANES * vector))
        case "select_best":
            return _Work(rows, arguments["MOST"] * PART // LANES + 2 * arguments["groups"], [arguments["key_bits"]], 2)
        case "score_parts":
            return _Work(rows, width, _turns(width, SCORE_PART, SCORE_PART), 0)
        case "join_parts":
            return _Work(rows, 24 * arguments["parts"], [0], 0)
        case "join_scores":
            return _Work(rows, 5 * arguments["parts"], [math.ceil(arguments["parts"] / 32)])
    raise KeyError(f"no model of the kernel {name}")


def _turns(width: int, part: int, per_turn: int) -> list[int]:
    return [math.ceil(min(part, width - start) / per_turn) for start in range(0, width, part)]
