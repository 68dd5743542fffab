"""A sparse-attention plan against the entries that each row really has. A longer plan is only an upper bound."""

from collections.abc import Iterator

import numpy as np

from tapreport.tap.format.audit import AuditCounts, Event
from tapreport.tap.format.records import Step
from tapreport.tap.messages.ring import Bytes, TensorSlot


def short_plans(
    step: Step, plans: dict[str, tuple[TensorSlot, TensorSlot]], data: Bytes, counts: AuditCounts
) -> Iterator[Event]:
    """`plans` has, by checkpoint, the planned and the valid entries of the step's first tokens."""
    most = 0
    for name, slots in plans.items():
        planned, valid = (slot.array(data) for slot in slots)
        rows = min(len(planned), len(valid), len(step.tokens))
        most = max(most, rows)
        for token in np.flatnonzero(planned[:rows] < valid[:rows]).tolist():
            req, pos = step.req_of(token), int(step.positions[token])
            detail = {"planned": int(planned[token]), "valid": int(valid[token])}
            yield Event("plan_mismatch", req, pos, step.step, [name], detail=detail)
    counts.plans += most
