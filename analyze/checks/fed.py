"""The token fed is the token sampled, or the prompt's."""

from ...tap.chains import Break, TokenChain
from ...tap.record import Step
from ..findings import INPUTS, Coverage, Finding
from ..phrases import count
from ..stream import Moment
from .base import Context
from .chain import ChainCheck

_SOURCES = {"prompt": "its prompt has", "sample": "its last step sampled", "draft": "the draft was accepted as"}


class Fed(ChainCheck):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context, TokenChain())

    def see(self, moment: Moment[Step]) -> None:
        if self.context.run.headers[next(iter(moment.records))].coords.pp == 0:  # later stages read no tokens
            super().see(moment)

    def explain(self, step: Step, rank: int, broken: Break) -> None:
        req, pos, fed = step.req_of(broken.token), int(step.positions[broken.token]), int(step.tokens[broken.token])
        finding = Finding(
            "wrong_token_fed",
            "fault",
            "the model was fed the wrong token",
            f"{req} was fed token {fed} at position {pos}, but {_SOURCES[broken.source]} {broken.expected}.",
            step=step.step,
            rank=rank,
            req=req,
            pos=pos,
            evidence={"fed": fed, "expected": broken.expected, "source": broken.source},
        )
        self.report(finding, INPUTS + 0.1)  # after a wrong position or an odd rank, which would explain it

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'token')} against the prompt or the last pick"
        return [Coverage.of("fed", self.rows, detail, "no token's source was recorded")]
