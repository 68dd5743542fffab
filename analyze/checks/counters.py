"""The host's count of a request's computed tokens against the device's, and its positions against both."""

from itertools import compress

from ...tap.alarms import bad_counters
from ...tap.record import Step
from ..findings import INPUTS, Coverage, Finding
from ..phrases import count, ranks_named
from ..stream import Moment
from .base import Check, Context, Reported, batches


class Counters(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._speculative = any(header.speculative for header in context.run.headers.values())
        self._reported = Reported()

    def see(self, moment: Moment[Step]) -> None:
        self._reported.update(moment)
        culprits: dict[str, list[int]] = {}
        rows = 0
        for step, ranks in batches(moment):
            rows = max(rows, self.context.wanted_tokens(step))
            for req in compress(step.reqs, bad_counters(step, self._speculative).tolist()):
                if self.context.req in req:
                    culprits.setdefault(req, []).extend(ranks)
        self.rows += rows
        for req, ranks in culprits.items():
            if self._reported.is_new(req):
                self.report(_explain(moment.records[ranks[0]], req, ranks), INPUTS - 0.5)

    def coverage(self) -> list[Coverage]:
        bound = ", the host's as an upper bound" if self._speculative else ""
        detail = f"host and device counters and positions of {count(self.rows, 'row')}{bound}"
        return [Coverage.of("counters", self.rows, detail, "no rows")]


def _explain(step: Step, req: str, ranks: list[int]) -> Finding:
    i = step.reqs.index(req)
    host, device, length = int(step.host_computed[i]), int(step.device_computed[i]), int(step.seq_lens[i])
    positions = step.positions[step.starts[i] :][: step.counts[i]].tolist()
    fed = f"position {positions[0]}" if len(positions) == 1 else f"positions {positions[0]} to {positions[-1]}"
    return Finding(
        "host_dev_mismatch",
        "fault",
        "host and device counters disagree",
        f"For {req} on {ranks_named(ranks)}, the host counts {host} computed tokens and the device {device}. "
        f"It was fed {count(len(positions), 'token')} at {fed}, with a sequence length of {length}.",
        step=step.step,
        rank=ranks[0],
        ranks=ranks,
        req=req,
        pos=positions[0],
        evidence={"host": host, "device": device, "seq_len": length},
    )
