"""Writes dumps: the full vectors of some of a step's rows, as plain data that loads with `weights_only=True`."""

from typing import Any

import numpy as np

from tapreport.tap.format.records import DUMP_FORMAT, LOST_DUMP, Header, Step
from tapreport.tap.format.types import Ints
from tapreport.tap.messages.errors import ErrorQueue
from tapreport.tap.messages.ring import Bytes
from tapreport.tap.messages.step import StepMessage

from .segments import SegmentWriter
from .torch_file import Matrix, torch_file

MOST_SPLIT_DUMPS = 4
_FROM_HEADER = ("run", "rank", "model", "dtype", "device", "level", "quantized", "moe")


class Dumps:
    def __init__(self, header: Header, segments: SegmentWriter) -> None:
        self._header, self._segments, self._splits = header, segments, 0

    @property
    def may_dump_splits(self) -> bool:
        return self._splits < MOST_SPLIT_DUMPS

    def start_again(self) -> None:
        self._splits = 0

    def write(
        self, message: StepMessage, step: Step, data: Bytes | None, split_rows: list[int], errors: ErrorQueue
    ) -> str | None:
        """Returns the file's name, if the step has rows to dump. `data` is the message's slice of vectors."""
        candidates, slots = message.selection.dump_candidates, message.vector_slots
        if not split_rows and not message.selection.forced_dump.any():
            return None
        split = np.isin(candidates, split_rows if self.may_dump_splits else [])
        if not (chosen := message.selection.forced_dump | split).any():
            return None
        if data is None:
            raise MemoryError("the ring of vectors was full")
        row_bytes = sum(slot.end - slot.start for slot in slots.values()) // len(candidates)
        self._segments.budget.check_dump_fits(row_bytes * int(chosen.sum()))
        vectors = {name: Matrix(slot.raw_rows(data)[chosen], slot.dtype, slot.shape[1]) for name, slot in slots.items()}
        name = self._segments.write_dump(step.step, _serialize(self._header, step, candidates[chosen], vectors))
        self._splits += bool(split.any())
        if len(slots) < step.fingerprints.hashes.any(0).sum():
            errors.add(step.step, LOST_DUMP, "its last checkpoints did not fit: narrow VLLM_TAP_ROWS or VLLM_TAP_REQ")
        return name


def _serialize(header: Header, step: Step, rows: Ints, vectors: dict[str, Matrix]) -> bytes:
    """`rows` index the step's fingerprinted rows."""
    tensors, absent = {}, {}
    for column, checkpoint in enumerate(header.checkpoints):
        missing = (step.fingerprints.hashes[rows, column] == 0) | (checkpoint.name not in vectors)
        if missing.any():
            absent[checkpoint.name] = np.flatnonzero(missing).tolist()
        if not missing.all():
            tensors[checkpoint.name] = vectors[checkpoint.name]
            vectors[checkpoint.name].data[missing] = 0
    described = {name: getattr(header, name) for name in _FROM_HEADER}
    described |= {"step": step.step, "tp": header.sizes.tp, "cache_dtype": header.engine.get("cache_dtype")}
    table = [dict(vars(checkpoint)) for checkpoint in header.checkpoints]
    dump = {
        "rows": [_describe(step, row) for row in rows.tolist()],
        "cps": tensors,
        "extra": {"format": DUMP_FORMAT, **described, "checkpoints": table, "absent": absent},
    }
    return torch_file(dump)


def _describe(step: Step, row: int) -> dict[str, Any]:
    token, key = int(step.rows[row]), int(step.keys[row])
    return {
        "req": step.req_of(token),
        "pos": int(step.positions[token]),
        "tok": int(step.tokens[token]),
        "key": f"{key:016x}" if key else None,
        "phase": step.phase_of(token),
    }
