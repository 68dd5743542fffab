"""Each token is computed with its own request's LoRA adapter, or with none. The recorder has done the comparing."""

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Step

from .base import Check, Context, Reported, finding_of


class AdapterCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._reported = Reported()

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        found: dict[str, tuple[Event, list[int]]] = {}
        for rank, step in group.records.items():
            for event in step.adapters.events if step.adapters else ():
                found.setdefault(event.req, (event, []))[1].append(rank)
        if group.first_rank.adapters:
            self.rows += self.context.wanted_tokens(group.first_rank)
        for event, ranks in found.values():
            if self.context.selects(event.req) and self._reported.is_new(event.req):
                self.report(_explain(event, ranks))

    def coverage(self) -> list[Coverage]:
        detail = f"the LoRA slots of {count(self.rows, 'row')}, against the adapters that their requests asked for"
        return [Coverage("adapters", True, self.rows, detail=detail)] if self.rows else []


def _explain(event: Event, ranks: list[int]) -> Finding:
    slot, wanted, got = (event.detail.get(name) for name in ("slot", "wanted", "got"))
    used = "no adapter" if slot == -1 else f"LoRA slot {slot}, which holds {got or 'no adapter that is in use'}"
    message = f"{event.req} asked for {wanted or 'no adapter'}, and was computed with {used}."
    return finding_of(
        event, "a request got the wrong adapter", message, rank=ranks[0], ranks=ranks, evidence=event.detail
    )
