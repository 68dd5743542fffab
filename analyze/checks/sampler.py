"""A greedy request gets the token with the best logit, after its masks and penalties."""

import numpy as np

from ...tap.alarms import missed_argmax
from ...tap.record import Step
from ..findings import SAMPLING, Coverage, Finding
from ..phrases import count, ranks_named
from ..stream import Moment
from .base import Check, Context, batches


class Sampler(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._unjudged = 0

    def see(self, moment: Moment[Step]) -> None:
        misses: dict[tuple[str, int], list[tuple[int, int]]] = {}
        counted = False
        for step, ranks in batches(moment):
            if (samples := step.samples) is None:
                continue
            wanted = self.context.wanted(step)[step.owners[samples.row]]
            if not counted:
                judged = int(np.count_nonzero(wanted & samples.greedy & ~np.isnan(samples.behind)))
                self.rows += judged
                self._unjudged += int(np.count_nonzero(wanted)) - judged
                counted = True
            for i in (missed_argmax(samples) & wanted).nonzero()[0].tolist():
                token = samples.row[i]
                spots = misses.setdefault((step.req_of(token), int(step.positions[token])), [])
                spots += [(rank, i) for rank in ranks]
        for (req, pos), spots in misses.items():
            self.report(_explain(moment, req, pos, spots), SAMPLING)

    def coverage(self) -> list[Coverage]:
        detail = count(self.rows, "greedy pick") + (f", of {self.rows + self._unjudged:,}" if self._unjudged else "")
        otherwise = "no pick was greedy with finite logits" if self._unjudged else "no token was sampled"
        return [Coverage.of("sampler", self.rows, detail, otherwise)]


def _explain(moment: Moment[Step], req: str, pos: int, spots: list[tuple[int, int]]) -> Finding:
    (rank, i), ranks = spots[0], [rank for rank, _ in spots]
    samples = moment.records[rank].samples
    assert samples is not None
    sampled, argmax, behind = int(samples.sampled[i]), int(samples.argmax[i]), float(samples.behind[i])
    margin = "which was masked out" if behind > 1e38 else f"whose logit is at least {behind:.3g} lower"
    return Finding(
        "sampler",
        "fault",
        "a greedy request did not get its argmax",
        f"{req} should have got token {argmax}, but on {ranks_named(ranks)} it got {sampled}, {margin}.",
        step=moment.step,
        rank=rank,
        ranks=ranks,
        req=req,
        pos=pos,
        last_good="logits",
        evidence={"sampled": sampled, "argmax": argmax, "behind": behind},
    )
