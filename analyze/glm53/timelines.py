"""Collects each request's timeline from the lowest rank."""

from tapreport.analyze.checks.base import Check
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage

from .record import Glm53Step


class Glm53Timelines(Check[Glm53Step]):
    def on_step(self, group: StepGroup[Glm53Step]) -> None:
        step = group.first_rank
        positions = {row["req"]: row.get("pos") for row in step.rows}
        gaps = {sample["req"]: sample.get("gap") for sample in step.sample}
        sampled = (
            (req, positions.get(req), token, gaps.get(req))
            for req, fed in step.fed.items()
            for token in (fed if isinstance(fed, list) else [fed])
            if type(token) is int and abs(token) < 1 << 63
        )
        self.context.store.add_sampled(step.step, ((*each, None, None) for each in sampled))

    def coverage(self) -> list[Coverage]:
        return []
