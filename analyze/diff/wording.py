"""Departures from the noise, as findings."""

from typing import Any

import numpy as np

from ...tap.record import Checkpoint, Ints
from ..explain import Pattern
from ..findings import Finding
from ..phrases import agree_through, count, percent
from .cases import pattern_of
from .comparison import Comparison
from .departures import Departure
from .floor import STORAGE_ERROR

_ELEVATED = 2  # times the floor
_LIKE_A_FLIP = 0.15
_TIES_IN_FLOAT32 = 2e-4  # of routers' choices, with room to spare: float32's rounding over the gap among 256 experts


def located(comparison: Comparison, pair: int, at: Checkpoint | None = None) -> dict[str, Any]:
    """A finding's fields for a pair of rows. The step, rank and request are the bad run's."""
    pairs = comparison.pairs
    numbers = {name: int(pairs.rows[name][pair]) for name in ("step", "rank", "pos")}
    place = {"layer": at.layer, "checkpoint": at.name} if at else {}
    return {**numbers, **place, "req": pairs.bad.req_of(pairs.bad_rows[pair])}


def departure_finding(comparison: Comparison, departure: Departure, kind: str) -> Finding:
    pairs, first = comparison.pairs, int(departure.pairs[0])
    departure = _at_its_route(comparison, departure)
    place, checkpoint = departure.place, pairs.checkpoints[departure.place]
    before = np.flatnonzero(comparison.compared[first, :place])
    last_good = pairs.checkpoints[before[-1]].name if len(before) else None
    size = float(comparison.distances.apart[first, place])
    noise = float(comparison.evidence.floor.noise[first, place]) + STORAGE_ERROR
    pattern, dumped = pattern_of(comparison, departure)
    how = "hold other ids" if checkpoint.discrete else f"differ by {percent(size)}"
    how += f" (rounding here is {percent(noise)})" if np.isfinite(size) and not checkpoint.discrete else ""
    where, out = located(comparison, first, checkpoint), _elevated(comparison, departure)
    sentences = [
        f"In {where['req']}, {pairs.bad.label} and {pairs.good.label} {agree_through(last_good)}{how}.",
        pattern.sentence if pattern else None,
        _extent(comparison, place, out),
        _one_copy(comparison, first, out),
    ]
    if checkpoint.discrete and _as_rare_as_ties(comparison, departure):
        message = f"{sentences[0]} So few are a near tie, and what follows from it is not judged."
        return Finding("route_flip", "note", "a row took other experts", message, last_good=last_good, **where)
    partner = pairs.good_rows[first]
    return Finding(
        kind,
        "fault",
        f"{pairs.bad.label} leaves {pairs.good.label} at {checkpoint.name}",
        " ".join(filter(None, sentences)),
        last_good=last_good,
        other_req=pairs.good.req_of(partner) if "vllm" in pairs.good.header.versions else None,
        evidence={
            "distance": size,
            "noise": noise,
            "exact": bool(comparison.distances.exact[first, place]),
            "rows": len(out),
            "weight_updates": int(pairs.rows["weights"][first]),
            "other_step": int(pairs.good.rows["step"][partner]),
            "pattern": pattern and {"name": pattern.name, **pattern.facts},
        },
        next=_next(comparison, first, pattern, dumped),
        **where,
    )


def flip_notes(comparison: Comparison) -> list[Finding]:
    """Rows that are far off where a flipped route can explain it."""
    apart, checkpoints = comparison.distances.apart, comparison.pairs.checkpoints
    far = (apart > _LIKE_A_FLIP) & (comparison.evidence.after_a_router | [each.discrete for each in checkpoints])
    if not len(rows := np.flatnonzero(far.any(1) & ~comparison.spoilt)):
        return []
    first = int(rows[comparison.pairs.rows["pos"][rows].argmin()])
    checkpoint = checkpoints[int(far[first].argmax())]
    message = (
        f"That is so in {len(rows):,} of {count(len(apart), 'row')}. Rounding flips such choices at near ties, "
        "so only a difference that most neighbouring rows share is a fault."
    )
    title = "some rows took other experts" if checkpoint.discrete else "some rows differ as after a flipped MoE route"
    where = located(comparison, first, checkpoint)
    return [Finding("route_flip", "note", title, message, evidence={"rows": len(rows)}, **where)]


def _at_its_route(comparison: Comparison, departure: Departure) -> Departure:
    """Ids are never a fault on their own, but they are the cause if they differ just before one."""
    place = departure.place
    while place and comparison.pairs.checkpoints[place - 1].discrete:
        place -= 1
        if (comparison.distances.apart[departure.pairs, place] > 0).all():
            return Departure(place, departure.pairs)
    return departure


def _as_rare_as_ties(comparison: Comparison, departure: Departure) -> bool:
    rounded = (comparison.distances.apart[departure.pairs, : departure.place] > 0).any(1).all()
    choices = comparison.compared[:, [each.discrete for each in comparison.pairs.checkpoints]].sum()
    return bool(rounded and len(departure.pairs) <= _TIES_IN_FLOAT32 * choices)


def _elevated(comparison: Comparison, departure: Departure) -> Ints:
    """Once a fault is established, rows that are less far out count too."""
    floor, place = comparison.evidence.floor, departure.place
    high = floor.error[:, place] > _ELEVATED * floor.noise[:, place]
    if len(departure.pairs) == 1:
        return departure.pairs
    return np.union1d(departure.pairs, np.flatnonzero(high & comparison.evidence.follows(departure)))


def _extent(comparison: Comparison, place: int, out: Ints) -> str:
    rows, compared = comparison.pairs.rows, comparison.compared[:, place]
    decode = rows["decode"]
    phase = ""
    if len(out) > 1 and len(set(decode[out].tolist())) < len(set(decode[compared].tolist())):
        phase = f", all in {'decode' if decode[out[0]] else 'prefill'}"
    reqs = count(len(np.unique(rows["req"][out])), "request")
    return f"It shows there in {len(out):,} of {count(int(compared.sum()), 'row')}, in {reqs}{phase}."


def _one_copy(comparison: Comparison, first: int, out: Ints) -> str | None:
    """Where TP ranks' copies of a row differ, each is a pair of its own."""
    rows = comparison.pairs.rows
    copies = np.flatnonzero((rows["key"] == rows["key"][first]) & (rows["step"] == rows["step"][first]))
    copies = copies[rows["req"][copies] == rows["req"][first]]
    if np.isin(copies, out).all():
        return None
    return f"Rank {rows['rank'][first]}'s copy is off, and another rank's is not."


def _next(comparison: Comparison, first: int, pattern: Pattern | None, dumped: bool) -> str | None:
    pairs = comparison.pairs
    deeper = any(side.header.level != "deep" for side in (pairs.good, pairs.bad))
    vectors = not dumped and (pattern is None or pattern.needs_dumps)
    if not (deeper or vectors):
        return None
    settings = []
    for side, row in ((pairs.bad, pairs.bad_rows[first]), (pairs.good, pairs.good_rows[first])):
        if "transformers" not in side.header.versions:
            step = int(side.rows["step"][row])
            wanted = ["VLLM_TAP=deep"] * deeper + [f"VLLM_TAP_VECTORS={step}-{step}"] * vectors
            settings.append(f"{side.label} with {' '.join(wanted)}")
    aims = ["see inside the layer"] * deeper + ["look for a pattern in the full vectors"] * vectors
    return f"to {' and '.join(aims)}, record {', and '.join(settings) or 'with level=deep and dumps=True'}"
