"""Compares tensor-parallel ranks by their digests, in steps whose fingerprints some of them did not write."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, percent
from tapreport.tap.format.digests import CRCS, RankDigest
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Floats
from tapreport.tap.noise import limits
from tapreport.tap.noise.precision import Precision

from .base import Context
from .vote import Disagreement, vote

# By CRC: the kind of finding, and what it covers.
_INPUTS = {
    "batch": ("rank_rows", "batch, counters or positions"),
    "fed": ("rank_fed", "fed token"),
    "slots": ("rank_slots", "cache slots"),
    "sampled": ("rank_sampled", "sampled tokens"),
}
_CRC = {name: at for at, name in enumerate(CRCS.names or ())}
_SETTLE = "run `tapreport set DIR --level light` and send the request again: that measures each layer on each rank"
_MOST_ROWS = 64

# Given a kind, what it covers, the ranks, the step, and the request's place in its batch, or None if that is unknown.
ReportInputs = Callable[[str, str, Disagreement, Step, int | None], None]


@dataclass
class _Differences:
    """One request's rows in steps in which the ranks' bits differed."""

    widest: float = 0
    place: tuple[int, int, int, Disagreement] | None = None  # of the widest: rank, step, position, and who differs
    alone: bool = False  # the other requests of that step agree
    sizes: list[float] = field(default_factory=list)


class DigestComparison:
    def __init__(self, context: Context[Step], report: Callable[[Finding, int], None], inputs: ReportInputs) -> None:
        self._context, self._report, self._report_inputs = context, report, inputs
        self._precision = Precision.of(next(iter(context.run.headers.values())))
        self._open: dict[str, _Differences] = {}
        self._broken: set[str] = set()
        self._squares = self._sums = 0.0
        self._has_unmeasured = False
        self.rows = self.differing_steps = 0

    def compare(self, rank: int, lead: Step, digests: dict[int, RankDigest]) -> None:
        """For one stage. `lead` is rank `rank`'s step, and its digest is among the others."""
        self.rows += self._context.wanted_tokens(lead)
        own = digests[rank]
        if all(other.crcs == own.crcs for other in digests.values()):
            return
        alike = all(len(other.checks) == len(lead.reqs) for other in digests.values())
        odd = np.any([other.checks != own.checks for other in digests.values()], 0) if alike else []
        for name, (kind, what) in _INPUTS.items():
            if disagreement := vote({each: digest.crcs[_CRC[name]] for each, digest in digests.items()}):
                places: list[int | None] = [int(place) for place in np.flatnonzero(odd)]
                for place in places or [None]:
                    self._report_inputs(kind, what, disagreement, lead, place)
                if name == "batch":
                    return
        # `tapreport set --req` may reach the ranks a step apart.
        digests = {
            each: digest for each, digest in digests.items() if digest.crcs[_CRC["rows"]] == own.crcs[_CRC["rows"]]
        }
        if disagreement := vote({each: digest.crcs[_CRC["replicated"]] for each, digest in digests.items()}):
            self.differing_steps += 1
            if any(digest.crcs[_CRC["hidden"]] != own.crcs[_CRC["hidden"]] for digest in digests.values()):
                self._measure(rank, lead, self._distances(own, list(digests.values())), disagreement)
            elif not self._has_unmeasured and self._context.wanted(lead).any():
                self._has_unmeasured = True
                self._report(_unmeasured(lead.step, disagreement), 0)

    def close(self, reqs: list[str] | None) -> None:
        """Those requests have ended, or with None all."""
        for req in list(self._open) if reqs is None else reqs:
            if req in self._open:
                self._say(req, is_fault=False)
            self._broken.discard(req)

    def _distances(self, own: RankDigest, digests: list[RankDigest]) -> Floats:
        """For each request, the widest of any rank. A sum's deviation is the row's norm, which varies little."""
        sums = own.sums.astype(np.float64)
        self._squares, self._sums = self._squares + np.nansum(sums**2), self._sums + np.isfinite(sums).sum()
        squares = np.fmax.reduce([((other.sums - sums) ** 2).mean(1) for other in digests if other is not own])
        norm = np.fmax(self._squares / max(self._sums, 1), (sums**2).mean(1))
        return np.asarray(np.sqrt(squares / np.fmax(norm, np.finfo(np.float32).tiny)))

    def _measure(self, rank: int, lead: Step, distances: Floats, disagreement: Disagreement) -> None:
        apart, measured = distances > limits.DIGEST_RESOLUTION, ~np.isnan(distances)
        alone = 2 * np.count_nonzero(apart) <= np.count_nonzero(measured) > 1
        for place in np.flatnonzero(measured & self._context.wanted(lead)).tolist():
            req, size = lead.reqs[place], float(distances[place])
            if req in self._broken or not (apart[place] or req in self._open):
                continue
            seen = self._open.setdefault(req, _Differences())
            seen.sizes = [*seen.sizes[1 - _MOST_ROWS :], size]
            if size > seen.widest:
                pos = int(lead.positions[lead.query_start_loc[place] + lead.counts[place] - 1])
                seen.widest, seen.place, seen.alone = size, (rank, lead.step, pos, disagreement), bool(alone)
            gross = seen.widest > (self._bound if seen.alone else limits.DIGEST_GROSS)
            lasting = len(seen.sizes) >= limits.DIGEST_ROWS and np.median(seen.sizes) > self._bound
            if gross or lasting:
                self._broken.add(req)
                self._say(req, is_fault=True)

    @property
    def _bound(self) -> float:
        return max(limits.ALONE * self._precision.at_the_end, limits.DIGEST_LEAST_BOUND)

    def _say(self, req: str, is_fault: bool) -> None:
        seen = self._open.pop(req)
        assert seen.place
        rank, step, pos, disagreement = seen.place
        header, order = self._context.run.headers[rank], self._context.order
        checkpoint_index = int(order.indices(rank)[header.digest_columns[1]])
        checkpoint, median = order.checkpoints[checkpoint_index], float(np.median(seen.sizes))
        doubts = not is_fault and (seen.alone or median > self._bound)
        message = (
            f"For {req} the ranks differ at {checkpoint.name} by about {percent(seen.widest)}, and in the median of "
            f"{count(len(seen.sizes), 'row')} by {percent(median)} (rounding can reach {percent(self._bound)}): "
            f"{disagreement.sides()}. A digest gives only a rough size, and not the layer where it began."
        )
        finding = Finding(
            "unexplained" if doubts else "rank_checkpoint",
            "fault" if is_fault else "note",
            f"ranks disagree on {checkpoint.name}",
            message,
            step=step,
            rank=disagreement.odd_rank,
            ranks=disagreement.suspects,
            req=req,
            pos=pos,
            checkpoint=checkpoint.name,
            evidence={"distance": seen.widest, "noise": self._bound},
            next=_SETTLE if is_fault or doubts else None,
            missing_evidence=doubts,
        )
        self._report(finding, checkpoint_index)


def _unmeasured(step: int, disagreement: Disagreement) -> Finding:
    message = (
        f"The ranks' bits differ at a replicated checkpoint, such as the logits, whose size a digest does not show: "
        f"{disagreement.sides()}. Later steps of this kind are only counted."
    )
    title, ranks = "ranks disagree on a checkpoint", disagreement.suspects
    return Finding(
        "unexplained",
        "note",
        title,
        message,
        step,
        disagreement.odd_rank,
        ranks=ranks,
        next=_SETTLE,
        missing_evidence=True,
    )
