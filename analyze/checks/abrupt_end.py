"""An engine that crashed or was killed. That is no wrong token, but what it was doing went unchecked."""

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.tap.format.records import AbruptEnd, Step

from .base import Check, Context


class AbruptEndCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._batch: list[str] = []

    def on_step(self, group: StepGroup[Step]) -> None:
        self._batch = group.first_rank.reqs

    def on_abrupt_end(self, rank: int, end: AbruptEnd) -> None:
        new = [request.req for request in end.admitted]
        cut_off = end.reqs or list(dict.fromkeys([*new, *(self._batch if end.live else ())]))
        how = f"raised {end.error}" if end.error else "ended without shutting down: it was killed, or it crashed"
        message = f"Rank {rank}'s engine {how.rstrip('.')}."
        if end.reqs:
            message += f" Step {end.step} was in flight, with {count(sum(end.counts), 'token')} of {listed(end.reqs)}."
        elif not end.error:
            message += f" No step was in flight, and {count(end.live, 'request')} had not finished."
        if new:
            message += f" New in that step: {listed(new)}."
        is_asked = not self.context.chooses or any(self.context.selects(req) for req in cut_off)
        finding = Finding(
            "abrupt_end",
            "note",
            "the engine crashed" if end.error else "the engine died",
            message,
            step=end.step,
            rank=rank,
            victims=cut_off or None,
            evidence={"reqs": end.reqs, "counts": end.counts, "computed": end.host_computed, "admitted": new}
            | {"error": end.error, "live": end.live},
            next="read the end of the server's log" + (", and send the new requests again alone" if new else ""),
            missing_evidence=is_asked and bool(end.error or end.reqs or end.live),
        )
        self.report(finding)

    def coverage(self) -> list[Coverage]:
        return []
