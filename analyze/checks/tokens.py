"""Collects each request's timeline. It judges nothing."""

from ...tap.record import Step
from ..findings import Coverage
from ..stream import Moment
from .base import Check


class Tokens(Check[Step]):
    def see(self, moment: Moment[Step]) -> None:
        scratch, steps = self.context.scratch, moment.records.values()
        for admission in moment.lead.admitted:
            scratch.add_prompt(admission.req, admission.tokens[: admission.prompt_len])
        step = next((step for step in steps if step.samples), None)
        if step and (samples := step.samples):
            reqs = [step.reqs[owner] for owner in step.owners[samples.row].tolist()]
            columns = step.positions[samples.row].tolist(), samples.sampled.tolist(), samples.gap.tolist()
            scratch.add_picks(step.step, zip(reqs, *columns, strict=True))

    def coverage(self) -> list[Coverage]:
        return []
