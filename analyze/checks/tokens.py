"""Collects each request's timeline. It judges nothing."""

import math

from ...tap.record import Step
from ..findings import Coverage
from ..scratch import Token
from ..stream import Moment
from .base import Check


class Tokens(Check[Step]):
    def see(self, moment: Moment[Step]) -> None:
        scratch, steps = self.context.scratch, moment.records.values()
        for admission in moment.lead.admitted:
            scratch.add_prompt(admission.req, admission.tokens[: admission.prompt_len])
        step = next((step for step in steps if step.samples), None)
        if step and (samples := step.samples):
            columns = [c.tolist() for c in (samples.row, step.positions[samples.row], samples.sampled, samples.gap)]
            scratch.add_tokens(
                [
                    (step.req_of(row), Token(step.step, pos, token, None if math.isnan(gap) else gap))
                    for row, pos, token, gap in zip(*columns, strict=True)
                ]
            )

    def coverage(self) -> list[Coverage]:
        return []
