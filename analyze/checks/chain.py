"""What the checks that follow a request from step to step have in common."""

from ...tap.chains import Break, PositionChain, TokenChain
from ...tap.record import Step
from ..stream import Moment
from .base import Check, Context, Reported


class ChainCheck(Check[Step]):
    """Follows the lowest rank, since `Ranks` holds the others to it. The picks come from the last pipeline stage."""

    def __init__(self, context: Context[Step], chain: PositionChain | TokenChain) -> None:
        super().__init__(context)
        self._chain = chain
        self._reported = Reported()
        self._last: tuple[int, int] | None = None  # a rank and a step

    def prime(self, moment: Moment[Step]) -> None:
        self._advance(moment)

    def see(self, moment: Moment[Step]) -> None:
        self._reported.update(moment)
        step = moment.lead
        for each in self._advance(moment):
            req = step.req_of(each.token)
            if self.context.req in req and self._reported.is_new(req):
                self.explain(step, next(iter(moment.records)), each)
        self.rows += sum(n for req, n in zip(step.reqs, self._chain.judged, strict=True) if self.context.req in req)

    def explain(self, step: Step, rank: int, broken: Break) -> None:
        raise NotImplementedError

    def _advance(self, moment: Moment[Step]) -> list[Break]:
        rank = next(iter(moment.records))
        follows = moment.step == 1 or self._last == (rank, moment.step - 1)
        self._last = rank, moment.step
        samples = next((step.samples for step in moment.records.values() if step.samples is not None), None)
        return self._chain.advance(moment.lead, samples, follows)
