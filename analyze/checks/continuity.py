"""Each step of a request continues its last: at the next position, with the sampled token or the prompt's."""

from itertools import compress

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count
from tapreport.tap.checks.continuity import PositionChain, TokenChain
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Step

from .base import Check, Context, Reported, finding_of

_WHY_THAT_POSITION = {
    "admission": "it was admitted with {expected} cached tokens",
    "step": "its last step ended at position {last}",
    "chunk": "the row before is at position {last}",
}
_WHY_THAT_TOKEN = {"prompt": "its prompt has", "sample": "its last step sampled", "draft": "the draft was accepted as"}


class _ChainCheck(Check[Step]):
    """Follows the lowest rank, as `RankCheck` compares the others with it. Samples come from the last stage."""

    def __init__(self, context: Context[Step], chain: PositionChain | TokenChain) -> None:
        super().__init__(context)
        self._chain = chain
        self._reported = Reported()
        self._last: tuple[int, int] | None = None  # a rank and a step

    def warm_up(self, group: StepGroup[Step]) -> None:
        self._advance(group)

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        step = group.first_rank
        for event in self._advance(group):
            if self.context.selects(event.req) and self._reported.is_new(event.req):
                self._explain(event, step, next(iter(group.records)))
        judged = self._chain.judged
        self.rows += sum(compress(judged, self.context.wanted(step).tolist()) if self.context.chooses else judged)

    def _explain(self, event: Event, step: Step, rank: int) -> None:
        raise NotImplementedError

    def _advance(self, group: StepGroup[Step]) -> list[Event]:
        rank = next(iter(group.records))
        follows = group.step == 1 or self._last == (rank, group.step - 1)
        self._last = rank, group.step
        samples = next((step.samples for step in group.records.values() if step.samples is not None), None)
        return self._chain.advance(group.first_rank, samples, follows)


class PositionCheck(_ChainCheck):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context, PositionChain(any(header.speculative for header in context.run.headers.values())))

    def _explain(self, event: Event, step: Step, rank: int) -> None:
        expected = event.detail["expected"]
        why = _WHY_THAT_POSITION[event.detail["source"]].format(expected=expected, last=expected - 1)
        title = f"positions {'skip ahead' if event.pos > expected else 'go back'}"
        message = f"{event.req} was run at position {event.pos} instead of {expected}, although {why}."
        # Counters that disagree are the cause of a break. Counters that agree only repeat it.
        i = step.reqs.index(event.req)
        after = None if step.host_computed[i] == step.device_computed[i] else "host_dev_mismatch"
        self.report(finding_of(event, title, message, rank=rank, evidence={"expected": expected}), after=after)

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')}, each against the row before"
        return [Coverage.of("positions", self.rows, detail, "no row follows a recorded one")]


class FedTokenCheck(_ChainCheck):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context, TokenChain())
        self._first_stage = {rank for rank, header in context.run.headers.items() if header.coords.pp == 0}

    def on_step(self, group: StepGroup[Step]) -> None:
        if next(iter(group.records)) in self._first_stage:  # later stages read no tokens
            super().on_step(group)

    def _explain(self, event: Event, step: Step, rank: int) -> None:
        fed, expected, why = event.detail["fed"], event.detail["expected"], _WHY_THAT_TOKEN[event.detail["source"]]
        message = f"{event.req} was fed token {fed} at position {event.pos}, but {why} {expected}."
        self.report(finding_of(event, "the model was fed the wrong token", message, rank=rank, evidence=event.detail))

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'token')} against the prompt or the last sampled token"
        return [Coverage.of("fed", self.rows, detail, "no token's source was recorded")]
