"""Which of two twins that split is the wrong one. Often the tap cannot tell."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tapreport.analyze.reader.aligned_step import AlignedStep
from tapreport.tap.format.types import Floats
from tapreport.tap.noise import limits

from .pair import Twin, TwinPair


@dataclass(frozen=True)
class Blame:
    twin: Twin
    other: Twin
    why: str | None  # None: a guess


def blame(
    pair: TwinPair, rank: int, checkpoint_index: int, recent: Sequence[AlignedStep], earlier: Twin | None
) -> Blame:
    """`earlier` is the first row that had their prefix, if an earlier step did."""
    first, second = pair.first, pair.second
    sides = [(first, second, pair.counterparts[rank]), (second, first, rank)]
    if pair.outvoted:
        return Blame(second, first, "its other twins agree with each other")
    if np.isinf(pair.distance_at(checkpoint_index)):
        counts = [
            pair.order.spread(r, t.batch.steps[r].fingerprints.nonfinite[t.row], 0)[checkpoint_index]
            for t, _, r in sides
        ]
        return Blame(*sides[int(counts[1] > counts[0])][:2], "its values there are not finite")
    if votes := _votes(pair, checkpoint_index, earlier):
        return Blame(*sides[int(votes > 0)][:2], "its other twins agree with each other")

    norms = [float(_norms(pair, twin.batch, its_rank, checkpoint_index)[twin.row]) for twin, _, its_rank in sides]
    usual = _usual_norms(pair, rank, checkpoint_index, recent)
    if len(usual):
        ratios = [norm / float(np.median(usual)) for norm in norms]
        strays = [not usual.min() / limits.NORM_SLACK <= norm <= usual.max() * limits.NORM_SLACK for norm in norms]
        if strays[0] != strays[1] and len(usual) >= limits.FEWEST_NORMS:
            side = strays.index(True)
            return Blame(*sides[side][:2], f"its norm there is {ratios[side]:.2g} times the usual")
        oddness = [max(ratio, 1 / max(ratio, 1e-9)) for ratio in ratios]
        if first.batch.places == second.batch.places and oddness[0] > oddness[1] * limits.NORM_SLACK:
            return Blame(first, second, None)
    # Decode rests on the cache and on graphs, and prefill is the second opinion.
    if (first.phase, second.phase) == ("decode", "prefill"):
        return Blame(first, second, None)
    return Blame(second, first, None)


def _votes(pair: TwinPair, checkpoint_index: int, earlier: Twin | None) -> int:
    """The other twins that side with the first, less those with the second. Rounding may keep them from being equal."""
    first, second = pair.first, pair.second
    if first.batch.places != second.batch.places:  # a fault that began in between would win the vote
        return 0
    keys = first.batch.first_rank.keys
    rows = set(np.flatnonzero(keys == keys[first.row]).tolist()) - {first.row, second.row}
    votes = 0
    for other in [Twin(first.batch, row) for row in rows] + ([earlier] if earlier else []):
        a, b = (
            TwinPair(other, twin, pair.headers, pair.order).distance_at(checkpoint_index) for twin in (first, second)
        )
        votes += int(a * limits.NEARER < b) - int(b * limits.NEARER < a)
    return votes


def _norms(pair: TwinPair, batch: AlignedStep, rank: int, checkpoint_index: int) -> Floats:
    return np.asarray(
        pair.order.spread(rank, batch.steps[rank].fingerprints.sketches["norm"], 0)[:, checkpoint_index], np.float64
    )


def _usual_norms(pair: TwinPair, rank: int, checkpoint_index: int, recent: Sequence[AlignedStep]) -> Floats:
    """The checkpoint's norms on the other rows of the twins' steps and the latest few."""
    key = pair.second.batch.first_rank.keys[pair.second.row]
    batches = [batch for batch in (pair.second.batch, pair.first.batch, *recent) if rank in batch.steps]
    norms = np.concatenate(
        [_norms(pair, batch, rank, checkpoint_index)[batch.first_rank.keys != key] for batch in batches]
    )
    return np.unique(norms[norms > 0])
