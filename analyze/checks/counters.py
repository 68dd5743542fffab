"""The host's count of a request's computed tokens against the device's, and its positions against both."""

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, ranks_named
from tapreport.tap.checks.step import counter_events
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Step

from .base import Check, Context, Reported, batches, finding_of


class CounterCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._speculative = any(header.speculative for header in context.run.headers.values())
        self._reported = Reported()

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        found: dict[str, tuple[Event, list[int]]] = {}
        rows = 0
        for step, ranks in batches(group):
            rows = max(rows, self.context.wanted_tokens(step))
            for event in counter_events(step, self._speculative):
                if self.context.selects(event.req):
                    found.setdefault(event.req, (event, []))[1].extend(ranks)
        self.rows += rows
        for event, ranks in found.values():
            if self._reported.is_new(event.req):
                self.report(_explain(event, ranks))

    def coverage(self) -> list[Coverage]:
        bound = ", the host's as an upper bound" if self._speculative else ""
        detail = f"host and device counters and positions of {count(self.rows, 'row')}{bound}"
        return [Coverage.of("counters", self.rows, detail, "no rows")]


def _explain(event: Event, ranks: list[int]) -> Finding:
    evidence = {name: event.detail[name] for name in ("host", "device", "seq_len")}
    (host, device, seq_len), tokens = evidence.values(), event.detail["tokens"]
    fed = f"position {event.pos}" if tokens == 1 else f"positions {event.pos} to {event.detail['last_pos']}"
    message = (
        f"For {event.req} on {ranks_named(ranks)}, the host counts {host} computed tokens and the device {device}. "
        f"It was fed {count(tokens, 'token')} at {fed}, with a sequence length of {seq_len}."
    )
    return finding_of(
        event, "host and device counters disagree", message, rank=ranks[0], ranks=ranks, evidence=evidence
    )
