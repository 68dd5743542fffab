"""A request's positions advance one at a time. Only preemption and rejected drafts take them back."""

from ...tap.chains import Break, PositionChain
from ...tap.record import Step
from ..findings import INPUTS, Coverage, Finding
from ..phrases import count
from .base import Context
from .chain import ChainCheck

_BECAUSE = {
    "admission": "it was admitted with {expected} cached tokens",
    "step": "its last step ended at position {last}",
    "chunk": "the row before is at position {last}",
}


class Positions(ChainCheck):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context, PositionChain(any(header.speculative for header in context.run.headers.values())))

    def explain(self, step: Step, rank: int, broken: Break) -> None:
        req, pos, expected = step.req_of(broken.token), int(step.positions[broken.token]), broken.expected
        because = _BECAUSE[broken.source].format(expected=expected, last=expected - 1)
        finding = Finding(
            "position_break",
            "fault",
            f"positions {'skip ahead' if pos > expected else 'go back'}",
            f"{req} was run at position {pos} instead of {expected}, although {because}.",
            step=step.step,
            rank=rank,
            req=req,
            pos=pos,
            evidence={"expected": expected},
        )
        # Counters that disagree are the cause of a break. Counters that agree only repeat it.
        owner = step.owners[broken.token]
        self.report(finding, INPUTS - (0.6 if step.host_computed[owner] == step.device_computed[owner] else 0.4))

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')}, each against the row before"
        return [Coverage.of("positions", self.rows, detail, "no row follows a recorded one")]
