"""Reads what the recorder found in fingerprints that a journal does not hold."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.errors import InputError
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Flags

from .base import Context


def found_events(group: StepGroup[Step], kind: str) -> Iterator[tuple[int, Event]]:
    """Each with its rank."""
    return ((rank, event) for rank, step in group.records.items() for event in step.found or () if event.kind == kind)


def checked_requests(context: Context[Step], step: Step) -> Flags:
    """For a step from a journal: the requests that `--req` selects, and whose fingerprints the recorder had."""
    assert step.journal
    return np.asarray(context.wanted(step) & (step.journal.row_hashes != 0))


def locate_event(context: Context[Step], event: Event, rank: int, step: Step) -> tuple[int, dict[str, Any]]:
    """Its checkpoint's place in `context.order`, and a finding's fields for that."""
    names = np.array([each.name for each in context.run.headers[rank].checkpoints], object)
    if not (own := names == next(iter(event.checkpoints), None)).any():
        raise InputError(f"step {step.step} of rank {rank} names a checkpoint that its header lacks")
    taken, row = np.ones(len(names), bool), event.detail.get("row")
    if step.journal:
        taken[step.journal.untaken] = False
    elif isinstance(row, int) and 0 <= row < len(step.rows):
        taken = step.fingerprints.hashes[row] != 0
    checkpoint_index = int(context.order.spread(rank, own, False).argmax())
    return checkpoint_index, context.order.locate(checkpoint_index, context.order.spread(rank, taken, True))
