"""Moves through a file by the step numbers that its lines start with, without reading what lies between."""

import re
from collections.abc import Iterator
from contextlib import suppress

from tapreport.analyze.result.errors import WRONG_SHAPE
from tapreport.tap.format.journal.decoder import JournalDecoder

from .lines import TapFile, parse_line

_STEP_NUMBER = re.compile(rb'\{"step": ?(\d{1,18})[,}]')
_SHORTEST_JUMP = 1 << 16
_MOST_OTHER_LINES = 16  # passed over in search of a step
_CAUTION = 16


def step_number(line: bytes) -> int | None:
    match = _STEP_NUMBER.match(line)
    return int(match[1]) if match else None


def seek_step(file: TapFile, step: int, start: int, end: int | None) -> int:
    """The offset of a line shortly before `step`, by bisection."""
    if file.packed:
        return start
    end = file.seek(0, 2) if end is None else end
    while end - start > _SHORTEST_JUMP:
        middle = (start + end) // 2
        offset, found = _step_after(file, middle)
        if found is not None and offset < end and found < step:
            start = offset
        else:
            end = middle
    return start


def seek_keyframe(file: TapFile, step: int, start: int, end: int | None, decoder: JournalDecoder) -> int:
    """The same in a journal: the offset of its last keyframe before `step`. `decoder` gets the prompts before that."""
    keyframe, offset, admissions = start, start, list[bytes]()
    while step > 1 and (end is None or offset < end) and (line := file.line_at(offset)):
        if (step_number(line) or 0) > step:
            break
        if b'"journal":{' in line and b'"base":' not in line:
            for earlier in admissions:
                with suppress(*WRONG_SHAPE):  # the prompts that refer to it then have unknown tokens
                    decoder.pass_over(parse_line(earlier) or {})
            keyframe, admissions = offset, []
        if b'"admitted"' in line:
            admissions.append(line)
        offset += len(line)
    return keyframe


def find_headers(file: TapFile, thorough: bool) -> Iterator[tuple[int, bytes]]:
    """The lines that could be headers, with their offsets: all lines, less stretches too short to hide a restart.

    A restart counts its steps afresh. To hide between step 960 and step 1,000 it would have to fit 1,000
    records into the room of 40. So jumps grow with the run, and a long file costs little more than a short one.
    """
    offset = fence = 0  # a jump to the fence has failed
    first = last = None
    line = file.line_at(0)
    while line:
        yield offset, line
        offset += len(line)
        if not thorough and not file.packed and (step := step_number(line)) is not None:
            first, last = step if first is None or last is None or step <= last else first, step
            jump = (step - first) * len(line) // _CAUTION
            jump = min(jump, (fence - offset) // 2) if offset < fence else jump
            if jump > max(_SHORTEST_JUMP, 2 * len(line)):
                landing, found = _step_after(file, offset + jump)
                line = file.line_at(landing) if found is not None and found > step else b""
                if line and landing - offset <= 2 * (step - first) * len(line) // _CAUTION:
                    offset = landing
                    continue
                fence = offset + jump
        line = file.line_at(offset)


def _step_after(file: TapFile, offset: int) -> tuple[int, int | None]:
    """The offset and the number of the next step that starts after `offset`."""
    for _ in range(_MOST_OTHER_LINES):
        offset = file.next_line_start(offset)
        if (step := step_number(file.read(32))) is not None:
            return offset, step
    return offset, None
