"""Reads a step as the recorder wrote it, and leaves its sketches on disk: they are most of a tap, and seldom needed.

A line in any other form is left to the JSON parser.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import orjson
import pybase64
from numpy.typing import NDArray

from tapreport.analyze.result.errors import WRONG_SHAPE, InputError
from tapreport.tap.format.codec import decode_step
from tapreport.tap.format.fingerprints import SKETCH, Fingerprints, packed_length, unpack
from tapreport.tap.format.records import Step

from .lines import TapFile, locate, open_file

_START = re.compile(rb'\{"step":(\d{1,18}),"time":(\d{1,18}(?:\.\d+)?),')
_HASH, _SKETCH, _ENDS = b',"hash":"', b'","sketch":"', (b'"}\n', b'"}\r\n')
_FIRST_READ = 1 << 12
_LONGEST_HEAD = 1 << 20


@dataclass(frozen=True)
class _StoredText:
    path: Path
    start: int
    length: int

    def __getitem__(self, part: slice) -> str:
        first, end, _ = part.indices(self.length)
        with open_file(self.path, jumps=True) as file:
            file.seek(self.start + first)
            text = file.read(end - first)
        try:
            if len(text) == end - first and pybase64.b64decode(text, validate=True) is not None:
                return text.decode()
        except ValueError:
            pass
        raise InputError(f"{locate(self.path, self.start)}: its sketches are damaged")


def skim_step(file: TapFile, offset: int, checkpoints: int) -> tuple[Step, int] | None:
    """The step on the line at `offset`, and the offset of the next line."""
    if file.packed or not (head := _read_head(file, offset)) or not (start := _START.match(head)):
        return None
    if (batch := _batch(int(start[1]), head[start.end() :])) is None:
        return None
    shape = len(batch.rows), checkpoints
    cells = len(batch.rows) * checkpoints
    hash_length, sketch_length = packed_length(cells * 8), packed_length(cells * SKETCH.itemsize)
    hash_start = offset + len(head) + len(_HASH)
    file.seek(hash_start)
    packed_hashes = file.read(hash_length)
    if file.read(len(_SKETCH)) != _SKETCH:
        return None
    sketch_start = hash_start + hash_length + len(_SKETCH)
    file.seek(sketch_start + sketch_length)
    if not (end := file.read(4)).startswith(_ENDS):
        return None
    try:
        hashes = unpack(packed_hashes, "<u8", shape)
    except ValueError:
        return None
    fingerprints = Fingerprints(hashes, _all_finite(shape), _StoredText(file.path, sketch_start, sketch_length))
    return batch.on_rank(float(start[2]), fingerprints), sketch_start + sketch_length + end.index(b"\n") + 1


def _read_head(file: TapFile, offset: int) -> bytes | None:
    """The line up to its fingerprints."""
    size = _FIRST_READ
    while size <= _LONGEST_HEAD:
        file.seek(offset)
        data = file.read(size)
        line_end = data.find(b"\n")
        if (end := data.find(_HASH, 0, size if line_end < 0 else line_end)) >= 0:
            return data[:end]
        if line_end >= 0 or len(data) < size:
            break
        size *= 4
    return None


@lru_cache(8)
def _batch(step: int, text: bytes) -> Step | None:
    """A step with no fingerprints. Healthy ranks write the same text, so they share one decoding."""
    try:
        fields = orjson.loads(b"{" + text + b"}")
        if "err" in fields or "nonfinite" in fields:
            return None
        return decode_step(fields | {"step": step, "time": 0.0, "hash": "", "sketch": ""}, 0)
    except WRONG_SHAPE:
        return None


@lru_cache(8)
def _all_finite(shape: tuple[int, int]) -> NDArray[np.uint16]:
    counts = np.zeros(shape, "<u2")
    counts.flags.writeable = False
    return counts
