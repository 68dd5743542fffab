"""Builds a dump: the full vectors of some of a step's rows, as plain data that loads with `weights_only=True`."""

import io
from typing import Any

import numpy as np

from tapreport.tap.format.records import FORMAT, Header, Step
from tapreport.tap.format.types import Ints
from tapreport.tap.messages.ring import Bytes

_FROM_HEADER = ("run", "rank", "model", "dtype", "device", "level", "quantized", "moe")


def serialize_dump(header: Header, step: Step, rows: Ints, vectors: dict[str, tuple[Bytes, str]]) -> memoryview:
    """`rows` index the step's fingerprinted rows. `vectors` has each checkpoint's [rows, bytes], and its dtype."""
    import torch  # the writer needs it for nothing else

    tensors, absent = {}, {}
    for column, checkpoint in enumerate(header.checkpoints):
        missing = (step.fingerprints.hashes[rows, column] == 0) | (checkpoint.name not in vectors)
        if missing.any():
            absent[checkpoint.name] = np.flatnonzero(missing).tolist()
        if not missing.all():
            data, dtype = vectors[checkpoint.name]
            data[missing] = 0
            tensors[checkpoint.name] = torch.from_numpy(data).view(getattr(torch, dtype))
    described = {name: getattr(header, name) for name in _FROM_HEADER}
    described |= {"step": step.step, "tp": header.sizes.tp, "cache_dtype": header.engine.get("cache_dtype")}
    table = [dict(vars(checkpoint)) for checkpoint in header.checkpoints]
    dump = {
        "rows": [_describe(step, row) for row in rows.tolist()],
        "cps": tensors,
        "extra": {"format": FORMAT, **described, "checkpoints": table, "absent": absent},
    }
    torch.save(dump, buffer := io.BytesIO())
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
