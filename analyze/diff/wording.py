"""Divergences, as findings."""

from typing import Any

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import agree_through, count, drifts, percent, why_unproved
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.types import Ints
from tapreport.tap.noise import limits
from tapreport.tap.noise.divergence import Divergence

from .cases import pattern_of
from .comparison import RunComparison
from .patterns import Pattern


def located(comparison: RunComparison, pair: int, at: Checkpoint | None = None) -> dict[str, Any]:
    """A finding's fields for a pair of rows. The step, rank and request are the bad run's."""
    pairs = comparison.pairs
    numbers = {name: int(pairs.rows[name][pair]) for name in ("step", "rank", "pos")}
    checkpoint_index = {"layer": at.layer, "checkpoint": at.name} if at else {}
    time = pairs.bad.store.clock.time_of(numbers["rank"], numbers["step"])
    return {**numbers, **checkpoint_index, "time": time, "req": pairs.bad.req_of(pairs.bad_rows[pair])}


def divergence_finding(comparison: RunComparison, divergence: Divergence, kind: str) -> Finding:
    pairs, first = comparison.pairs, int(divergence.pairs[0])
    divergence = comparison.detector.at_its_choice(divergence, comparison.distances.distance)
    checkpoint_index, checkpoint = divergence.checkpoint_index, pairs.checkpoints[divergence.checkpoint_index]
    before = np.flatnonzero(comparison.compared[first, :checkpoint_index])
    last_good = pairs.checkpoints[before[-1]].name if len(before) else None
    size = float(comparison.distances.distance[first, checkpoint_index])
    noise = comparison.detector.noise_at(first, checkpoint_index)
    pattern, dumped = pattern_of(comparison, divergence)
    how = "hold other ids" if checkpoint.discrete else f"differ by {percent(size)}"
    how += f" (rounding here is {percent(noise)})" if np.isfinite(size) and not checkpoint.discrete else ""
    where, out = located(comparison, first, checkpoint), _elevated(comparison, divergence)
    sentences = [
        f"In {where['req']}, {pairs.bad.label} and {pairs.good.label} {agree_through(last_good)}{how}.",
        pattern.sentence if pattern else None,
        _extent(comparison, checkpoint_index, out),
        divergence.drift and drifts(*divergence.drift),
        _one_copy(comparison, first, out),
        None if divergence.certain else why_unproved(comparison.precision.moe, comparison.precision.quantized),
    ]
    if checkpoint.discrete and not comparison.precision.flips_routes and _as_rare_as_ties(comparison, divergence):
        message = f"{sentences[0]} So few are a near tie, and what follows from it is not judged."
        return Finding("route_flip", "note", "a row took other experts", message, last_good=last_good, **where)
    partner, verb = pairs.good_rows[first], "diverges" if divergence.certain else "differs"
    return Finding(
        kind if divergence.certain else "unexplained",
        "fault" if divergence.certain else "note",
        f"{pairs.bad.label} {verb} from {pairs.good.label} at {checkpoint.name}",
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
        next=_next(comparison, first, pattern, dumped) if divergence.certain else settling_advice(comparison),
        missing_evidence=not divergence.certain,
        **where,
    )


def settling_advice(comparison: RunComparison) -> str:
    sides = comparison.pairs.good, comparison.pairs.bad
    ways = ["with VLLM_TAP=deep"] * any(side.header.level != "deep" for side in sides)
    ways += ["in float32"] * (comparison.precision.dtype != "float32" and not comparison.precision.quantized)
    return f"to settle it, record the same requests {' or '.join([*ways, 'with more tokens'])}, and compare again"


def flip_notes(comparison: RunComparison) -> list[Finding]:
    """Rows that are far off where a flipped route can explain it."""
    distance, checkpoints = comparison.distances.distance, comparison.pairs.checkpoints
    floor = comparison.detector.floor
    far = (distance > limits.TOGETHER[limits.FEWEST_AFTER_A_FLIP] * floor.noise) & (floor.flippable | floor.discrete)
    if not len(rows := np.flatnonzero(far.any(1) & ~comparison.downstream)):
        return []
    first = int(rows[comparison.pairs.rows["pos"][rows].argmin()])
    checkpoint = checkpoints[at := int(far[first].argmax())]
    at = min(at + checkpoint.discrete, len(checkpoints) - 1)
    message = (
        f"That is so in {len(rows):,} of {count(len(distance), 'row')}. Rounding flips such choices at near ties, "
        f"and a row alone may then be {percent(float(comparison.detector.bounds()[first, at]))} off."
    )
    title = "some rows took other experts" if checkpoint.discrete else "some rows differ as after a flipped MoE route"
    where = located(comparison, first, checkpoint)
    return [Finding("route_flip", "note", title, message, evidence={"rows": len(rows)}, **where)]


def _as_rare_as_ties(comparison: RunComparison, divergence: Divergence) -> bool:
    rounded = (comparison.distances.distance[divergence.pairs, : divergence.checkpoint_index] > 0).any(1).all()
    choices = comparison.compared[:, [each.discrete for each in comparison.pairs.checkpoints]].sum()
    return bool(rounded and len(divergence.pairs) <= limits.TIES_IN_FLOAT32 * choices)


def _elevated(comparison: RunComparison, divergence: Divergence) -> Ints:
    """Once a fault is established, rows that are less far out count too."""
    floor, checkpoint_index = comparison.detector.floor, divergence.checkpoint_index
    high = floor.error[:, checkpoint_index] > limits.ELEVATED * floor.noise[:, checkpoint_index]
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
