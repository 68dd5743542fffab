"""Twins that the recorder saw split within one batch, where too few of their fingerprints were kept to show it."""

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.tap.format.records import Step

from .base import Check, Context, Reported, finding_of
from .recorded import found_events, locate_event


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
