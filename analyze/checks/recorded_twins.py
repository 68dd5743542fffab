"""Twins that the recorder saw split within one batch, where too few of their fingerprints were kept to show it."""

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.tap.format.audit import Event
from tapreport.tap.format.fingerprints import cells_of
from tapreport.tap.format.records import Checkpoint, Step
from tapreport.tap.noise.distance import Distances
from tapreport.tap.noise.scales import tipped

from .base import Check, Context, Reported, finding_of
from .recorded import found_events, locate_event


def _only_tipped(event: Event, step: Step, checkpoints: list[Checkpoint]) -> bool:
    """An older recorder took a scale that rounding had tipped for a split."""
    if step.journal or not isinstance(row := event.detail.get("row"), int) or not 0 <= row < len(step.rows):
        return False
    twins = np.flatnonzero(step.keys == step.keys[row]).tolist()
    other = next((twin for twin in twins if step.req_of(step.rows[twin]) == event.other_req), row)
    first, second = (cells_of([(step.fingerprints, each)]) for each in (other, row))
    flags = tipped(Distances.between(first, second, None, np.zeros(len(checkpoints), bool)), checkpoints)[0]
    return any(flag and each.name in event.checkpoints for flag, each in zip(flags, checkpoints, strict=True))


class RecordedTwinCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._reported = Reported()
        self._with_fingerprints: list[tuple[Finding, int]] = []  # `TwinCheck` should find these, and say more

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        for rank, event in found_events(group, "pair_split"):
            if not self.context.selects(event.req) and not self.context.selects(str(event.other_req)):
                continue
            if _only_tipped(event, group.records[rank], self.context.run.headers[rank].checkpoints):
                continue
            if not self._reported.is_new(event.req):
                continue
            checkpoint_index, where = locate_event(self.context, event, rank, step := group.records[rank])
            message = (
                f"{event.req} and {event.other_req} have the same tokens, and the recorder saw them differ by more "
                f"than rounding at {where['checkpoint']}. Too few fingerprints were kept to say which is wrong."
            )
            title, victims = f"twins split at {where['checkpoint']}", [event.req, str(event.other_req)]
            finding = finding_of(event, title, message, rank=rank, victims=victims, **where)
            if step.journal:
                self.report(finding, checkpoint_index)
            else:
                self._with_fingerprints.append((finding, checkpoint_index))

    def finish(self) -> None:
        faults = (each for each in self.context.store if each.severity == "fault") if self._with_fingerprints else ()
        named = {req for fault in faults for req in (fault.req, fault.other_req) if req}
        for finding, checkpoint_index in self._with_fingerprints:
            if named.isdisjoint([finding.req, finding.other_req]):
                self.report(finding, checkpoint_index)

    def coverage(self) -> list[Coverage]:
        return []
