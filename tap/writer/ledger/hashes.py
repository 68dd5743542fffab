"""Puts a step's hashes together. The device hashes a row once, so one with a fingerprint has no hash of its own."""

from collections.abc import Iterator

import numpy as np

from tapreport.tap.format.records import Step
from tapreport.tap.messages.audit import AuditInputs
from tapreport.tap.messages.ring import Bytes, TensorSlot
from tapreport.tap.messages.step import Batch

from .kv_blocks import Words

WHOLE, SAMPLE = range(2)


def written_hashes(step: Step, columns: list[int], others: TensorSlot | None, data: Bytes) -> Words:
    """[tokens, layers] for one cache group, whose layers are the checkpoints `columns`."""
    taken = _low_halves(step, columns)
    if len(taken) == len(step.tokens):
        return np.ascontiguousarray(taken)
    if others is None:
        raise ValueError("the step's cache writes were not recorded")
    hashes, is_other = np.empty((len(step.tokens), len(columns)), np.int32), np.ones(len(step.tokens), bool)
    is_other[step.rows] = False
    hashes[step.rows], hashes[is_other] = taken, others.array(data)
    return hashes


def state_hashes(
    step: Step, batch: Batch, inputs: AuditInputs, data: Bytes, columns: dict[int, list[int]]
) -> Iterator[tuple[int, Words, Words]]:
    """For each recurrent group: [requests, 2, layers] before the step, and [requests, states, 2, layers] after it."""
    if not columns:
        return
    if inputs.states is None:
        raise ValueError("the step's recurrent states were not recorded")
    every = [column for own in columns.values() for column in own]
    before, after = (slot.array(data).reshape(len(step.reqs), -1, 2, len(every)) for slot in inputs.states)
    accepted = inputs.num_accepted_tokens
    before = before[np.arange(len(before)), (accepted.array(data) - 1).clip(0, before.shape[1] - 1) if accepted else 0]

    owners = step.row_to_req
    nth = step.rows - (step.query_start_loc + step.counts - batch.num_logits)[owners]
    has_state = (nth >= 0) & (nth < after.shape[1])
    after = after.copy()
    after[owners[has_state], nth[has_state], WHOLE] |= _low_halves(step, every)[has_state]
    start = 0
    for group, own in columns.items():
        yield group, before[..., start : start + len(own)], after[..., start : start + len(own)]
        start += len(own)


def _low_halves(step: Step, columns: list[int]) -> Words:
    halves, first = step.fingerprints.hashes.view("<i4")[:, ::2], columns[0]
    is_range = columns == list(range(first, first + len(columns)))  # as at `light`, where it saves a copy
    return halves[:, first : first + len(columns)] if is_range else halves[:, columns]
