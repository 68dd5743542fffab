"""Builds a dump: the full vectors of some of a step's rows, as plain data that loads with `weights_only=True`."""

import io
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .record import FORMAT, Flags, Header, Ints, Step

_FROM_HEADER = ("run", "rank", "model", "dtype", "device", "level", "quantized", "moe")


def build_dump(header: Header, step: Step, held: Ints, chosen: Flags, vectors: dict[str, Tensor]) -> dict[str, Any]:
    """`vectors` has a row for each of `held`, which index the step's fingerprinted rows."""
    rows, index = held[chosen], torch.from_numpy(np.flatnonzero(chosen))
    tensors, absent = {}, {}
    for column, checkpoint in enumerate(header.checkpoints):
        missing = (step.prints.hashes[rows, column] == 0) | (checkpoint.name not in vectors)
        if missing.any():
            absent[checkpoint.name] = np.flatnonzero(missing).tolist()
        if not missing.all():
            tensors[checkpoint.name] = vectors[checkpoint.name].index_select(0, index)
            tensors[checkpoint.name].view(torch.uint8)[torch.from_numpy(missing)] = 0
    described = {name: getattr(header, name) for name in _FROM_HEADER}
    described |= {"step": step.step, "tp": header.sizes.tp, "cache_dtype": header.engine.get("cache_dtype")}
    table = [dict(vars(checkpoint)) for checkpoint in header.checkpoints]
    return {
        "rows": [_describe(step, row) for row in rows.tolist()],
        "cps": tensors,
        "extra": {"format": FORMAT, **described, "checkpoints": table, "absent": absent},
    }


def serialise(dump: dict[str, Any]) -> memoryview:
    buffer = io.BytesIO()
    torch.save(dump, buffer)
    return buffer.getbuffer()


def _describe(step: Step, row: int) -> dict[str, Any]:
    token, key = int(step.rows[row]), int(step.keys[row])
    return {
        "req": step.req_of(token),
        "pos": int(step.positions[token]),
        "tok": int(step.tokens[token]),
        "key": f"{key:016x}" if key else None,
        "phase": step.phase_of(token),
    }
