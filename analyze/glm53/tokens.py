"""Collects each request's timeline from the lowest rank."""

from ..checks.base import Check
from ..findings import Coverage
from ..stream import Moment
from .record import Glm53Step


class Tokens(Check[Glm53Step]):
    def see(self, moment: Moment[Glm53Step]) -> None:
        step = moment.lead
        positions = {row["req"]: row.get("pos") for row in step.rows}
        gaps = {pick["req"]: pick.get("gap") for pick in step.sample}
        picks = (
            (req, positions.get(req), token, gaps.get(req))
            for req, fed in step.fed.items()
            for token in (fed if isinstance(fed, list) else [fed])
            if type(token) is int and abs(token) < 1 << 63
        )
        self.context.scratch.add_picks(step.step, picks)

    def coverage(self) -> list[Coverage]:
        return []
