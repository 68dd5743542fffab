"""A greedy request gets the token with the best logit, after its masks and penalties."""

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, ranks_named
from tapreport.tap.checks.step import sampler_events
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Step

from .base import Check, Context, batches, finding_of


class SamplerCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._unjudged = 0

    def on_step(self, group: StepGroup[Step]) -> None:
        found: dict[tuple[str, int], tuple[Event, list[int]]] = {}
        counted = False
        for step, ranks in batches(group):
            if (samples := step.samples) is None:
                continue
            if not counted:
                wanted = self.context.wanted(step)[step.token_to_req[samples.row]]
                judged = int(np.count_nonzero(wanted & samples.greedy & ~np.isnan(samples.logit_gap_to_best)))
                self.rows += judged
                self._unjudged += int(np.count_nonzero(wanted)) - judged
                counted = True
            for event in sampler_events(step):
                if self.context.req in event.req:
                    found.setdefault((event.req, event.pos), (event, []))[1].extend(ranks)
        for event, ranks in found.values():
            self.report(_explain(event, ranks))

    def coverage(self) -> list[Coverage]:
        detail = count(self.rows, "greedy token") + (f", of {self.rows + self._unjudged:,}" if self._unjudged else "")
        otherwise = "no token was sampled greedily from finite logits" if self._unjudged else "no token was sampled"
        return [Coverage.of("sampler", self.rows, detail, otherwise)]


def _explain(event: Event, ranks: list[int]) -> Finding:
    sampled, argmax, gap = (event.detail[name] for name in ("sampled", "argmax", "behind"))
    margin = "which was masked out" if gap > 1e38 else f"whose logit is at least {gap:.3g} lower"
    message = f"{event.req} should have got token {argmax}, but on {ranks_named(ranks)} it got {sampled}, {margin}."
    title = "a greedy request did not get its argmax"
    return finding_of(event, title, message, rank=ranks[0], ranks=ranks, last_good="logits", evidence=event.detail)
