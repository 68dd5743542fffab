"""Divergences, as findings."""

from typing import Any

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import agree_through, count, percent
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.types import Ints
from tapreport.tap.noise.divergence import Divergence
from tapreport.tap.noise.floor import STORAGE_ERROR

from .cases import pattern_of
from .comparison import RunComparison
from .patterns import Pattern

_ELEVATED = 2  # times the floor
_LIKE_A_FLIP = 0.15
_TIES_IN_FLOAT32 = 2e-4  # of routers' choices, with room to spare: float32's rounding over the gap among 256 experts


def located(comparison: RunComparison, pair: int, at: Checkpoint | None = None) -> dict[str, Any]:
    """A finding's fields for a pair of rows. The step, rank and request are the bad run's."""
    pairs = comparison.pairs
    numbers = {name: int(pairs.rows[name][pair]) for name in ("step", "rank", "pos")}
    checkpoint_index = {"layer": at.layer, "checkpoint": at.name} if at else {}
    return {**numbers, **checkpoint_index, "req": pairs.bad.req_of(pairs.bad_rows[pair])}


def divergence_finding(comparison: RunComparison, divergence: Divergence, kind: str) -> Finding:
    pairs, first = comparison.pairs, int(divergence.pairs[0])
    divergence = _at_its_route(comparison, divergence)
    checkpoint_index, checkpoint = divergence.checkpoint_index, pairs.checkpoints[divergence.checkpoint_index]
    before = np.flatnonzero(comparison.compared[first, :checkpoint_index])
    last_good = pairs.checkpoints[before[-1]].name if len(before) else None
    size = float(comparison.distances.distance[first, checkpoint_index])
    noise = float(comparison.detector.floor.noise[first, checkpoint_index]) + STORAGE_ERROR
    pattern, dumped = pattern_of(comparison, divergence)
    how = "hold other ids" if checkpoint.discrete else f"differ by {percent(size)}"
    how += f" (rounding here is {percent(noise)})" if np.isfinite(size) and not checkpoint.discrete else ""
    where, out = located(comparison, first, checkpoint), _elevated(comparison, divergence)
    sentences = [
        f"In {where['req']}, {pairs.bad.label} and {pairs.good.label} {agree_through(last_good)}{how}.",
        pattern.sentence if pattern else None,
        _extent(comparison, checkpoint_index, out),
        _one_copy(comparison, first, out),
    ]
    if checkpoint.discrete and _as_rare_as_ties(comparison, divergence):
        message = f"{sentences[0]} So few are a near tie, and what follows from it is not judged."
        return Finding("route_flip", "note", "a row took other experts", message, last_good=last_good, **where)
    partner = pairs.good_rows[first]
    return Finding(
        kind,
        "fault",
        f"{pairs.bad.label} diverges from {pairs.good.label} at {checkpoint.name}",
        " ".join(filter(None, sentences)),
        last_good=last_good,
        other_req=pairs.good.req_of(partner) if pairs.good.header.engine_name not in (None, "transformers") else None,
        evidence={
            "distance": size,
            "noise": noise,
            "exact": bool(comparison.distances.exact[first, checkpoint_index]),
            "rows": len(out),
            "weight_updates": int(pairs.rows["weights"][first]),
            "other_step": int(pairs.good.rows["step"][partner]),
            "pattern": pattern and {"name": pattern.name, **pattern.facts},
        },
        next=_next(comparison, first, pattern, dumped),
        **where,
    )


def flip_notes(comparison: RunComparison) -> list[Finding]:
    """Rows that are far off where a flipped route can explain it."""
    distance, checkpoints = comparison.distances.distance, comparison.pairs.checkpoints
    far = (distance > _LIKE_A_FLIP) & (comparison.detector.after_a_router | [each.discrete for each in checkpoints])
    if not len(rows := np.flatnonzero(far.any(1) & ~comparison.downstream)):
        return []
    first = int(rows[comparison.pairs.rows["pos"][rows].argmin()])
    checkpoint = checkpoints[int(far[first].argmax())]
    message = (
        f"That is so in {len(rows):,} of {count(len(distance), 'row')}. Rounding flips such choices at near ties, "
        "so only a difference that most neighbouring rows share is a fault."
    )
    title = "some rows took other experts" if checkpoint.discrete else "some rows differ as after a flipped MoE route"
    where = located(comparison, first, checkpoint)
    return [Finding("route_flip", "note", title, message, evidence={"rows": len(rows)}, **where)]


def _at_its_route(comparison: RunComparison, divergence: Divergence) -> Divergence:
    """Ids are never a fault on their own, but they are the cause if they differ just before one."""
    checkpoint_index = divergence.checkpoint_index
    while checkpoint_index and comparison.pairs.checkpoints[checkpoint_index - 1].discrete:
        checkpoint_index -= 1
        if (comparison.distances.distance[divergence.pairs, checkpoint_index] > 0).all():
            return Divergence(checkpoint_index, divergence.pairs)
    return divergence


def _as_rare_as_ties(comparison: RunComparison, divergence: Divergence) -> bool:
    rounded = (comparison.distances.distance[divergence.pairs, : divergence.checkpoint_index] > 0).any(1).all()
    choices = comparison.compared[:, [each.discrete for each in comparison.pairs.checkpoints]].sum()
    return bool(rounded and len(divergence.pairs) <= _TIES_IN_FLOAT32 * choices)


def _elevated(comparison: RunComparison, divergence: Divergence) -> Ints:
    """Once a fault is established, rows that are less far out count too."""
    floor, checkpoint_index = comparison.detector.floor, divergence.checkpoint_index
    high = floor.error[:, checkpoint_index] > _ELEVATED * floor.noise[:, checkpoint_index]
    if len(divergence.pairs) == 1:
        return divergence.pairs
    return np.union1d(divergence.pairs, np.flatnonzero(high & comparison.detector.follows(divergence)))


def _extent(comparison: RunComparison, checkpoint_index: int, out: Ints) -> str:
    rows, compared = comparison.pairs.rows, comparison.compared[:, checkpoint_index]
    decode = rows["decode"]
    phase = ""
    if len(out) > 1 and len(set(decode[out].tolist())) < len(set(decode[compared].tolist())):
        phase = f", all in {'decode' if decode[out[0]] else 'prefill'}"
    reqs = count(len(np.unique(rows["req"][out])), "request")
    return f"It shows there in {len(out):,} of {count(int(compared.sum()), 'row')}, in {reqs}{phase}."


def _one_copy(comparison: RunComparison, first: int, out: Ints) -> str | None:
    """Where TP ranks' copies of a row differ, each is a pair of its own."""
    rows = comparison.pairs.rows
    copies = np.flatnonzero((rows["key"] == rows["key"][first]) & (rows["step"] == rows["step"][first]))
    copies = copies[rows["req"][copies] == rows["req"][first]]
    if np.isin(copies, out).all():
        return None
    return f"Rank {rows['rank'][first]}'s copy is off, and another rank's is not."


def _next(comparison: RunComparison, first: int, pattern: Pattern | None, dumped: bool) -> str | None:
    pairs = comparison.pairs
    deeper = any(side.header.level != "deep" for side in (pairs.good, pairs.bad))
    vectors = not dumped and (pattern is None or pattern.needs_dumps)
    if not (deeper or vectors):
        return None
    settings = []
    for side, row in ((pairs.bad, pairs.bad_rows[first]), (pairs.good, pairs.good_rows[first])):
        if side.header.engine_name != "transformers":
            step = int(side.rows["step"][row])
            wanted = ["VLLM_TAP=deep"] * deeper + [f"VLLM_TAP_VECTORS={step}-{step}"] * vectors
            settings.append(f"{side.label} with {' '.join(wanted)}")
    aims = ["see inside the layer"] * deeper + ["look for a pattern in the full vectors"] * vectors
    return f"to {' and '.join(aims)}, record {', and '.join(settings) or 'with level=deep and dumps=True'}"
