"""A split between twins, as a finding."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np

from tapreport.analyze.checks.base import deeper
from tapreport.analyze.checks.row_window import Judgement, within_rounding
from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import agree_through, count, drifts, percent, ranks_named, why_unproved, wide_lead

from .blame import Blame
from .pair import Label, PairPlace, Twin, TwinPair

_OLD_WEIGHTS = "A weight update could explain it: the cache of one may be partly from older weights."


def rounding_note(judgement: Judgement[PairPlace], ranks: list[int], order: CheckpointOrder) -> Finding:
    other, twin = judgement.row.place.labels
    fields = _fields(judgement, twin, other, ranks, order)
    fields.update(rank=ranks[0], last_good=None)
    rows, title = count(judgement.rows, "row"), f"twins round differently, most at {fields['checkpoint']}"
    message = f"{_names(judgement.row.place)} differ in {rows}, and most by {percent(judgement.size)}."
    return Finding("pair_split", "note", title, f"{message} {within_rounding(judgement)}", **fields)


def _fields(
    judgement: Judgement[PairPlace], twin: Label, other: Label, ranks: list[int], order: CheckpointOrder
) -> dict[str, Any]:
    distance = judgement.distance
    differing = order.differing(distance)
    evidence = {
        "distance": judgement.size,
        "largest_distance": float(np.nanmax(np.where([each.discrete for each in order.checkpoints], 0, distance))),
        "noise": judgement.noise,
        "rows": judgement.rows,
        "differing": len(differing),
        "compared": int((~np.isnan(distance)).sum()),
        "checkpoints": differing[:40],
        "other_step": other.step,
        "lockstep": judgement.row.lockstep,
    }
    where = {"step": twin.step, "ranks": ranks, "req": twin.req, "other_req": other.req, "pos": judgement.row.pos}
    return where | order.locate(judgement.checkpoint_index, ~np.isnan(distance)) | {"evidence": evidence}


def split_finding(
    pair: TwinPair, judgement: Judgement[PairPlace], ranks: list[int], blamed: Blame, folder: Path
) -> Finding:
    """For twins that differ by more than rounding."""
    twin, other = blamed.twin, blamed.other
    rank = ranks[0] if twin is pair.second else pair.counterparts[ranks[0]]
    fields = _fields(judgement, twin.label, other.label, ranks, pair.order)
    fields.update(rank=rank, pos=twin.pos)
    largest, differing, compared = map(fields["evidence"].get, ("largest_distance", "differing", "compared"))
    widest = f", the widest by {percent(largest)}" if np.isfinite(largest) else ""
    sentences = [
        f"{_names(judgement.row.place)} {agree_through(fields['last_good'])}{_how(pair, judgement, ranks)}.",
        f"{differing} of {count(compared, 'checkpoint')} differ{widest}.",
        *_extent(judgement),
        f"{twin.req} looks wrong: {blamed.why}." if blamed.why else "The tap cannot tell which one is wrong.",
    ]
    if judgement.is_fault and not (pair.doubtful and np.isfinite(judgement.size)):
        title, advice = f"twins split at {fields['checkpoint']}", _next_command(pair, twin, other, rank, folder)
        return Finding("pair_split", "fault", title, " ".join(sentences), next=advice, **fields)
    sentences.append(
        _OLD_WEIGHTS if pair.doubtful else why_unproved(pair.headers[rank].moe, pair.headers[rank].quantized)
    )
    advice = (
        f"{shlex.join(['tapreport', 'reference', str(folder), '--req', twin.req])}, or send it again at VLLM_TAP=deep"
    )
    title = f"twins differ beyond rounding at {fields['checkpoint']}"
    fields |= {"next": advice, "missing_evidence": True}
    return Finding("unexplained", "note", title, " ".join(sentences), **fields)


def _names(place: PairPlace) -> str:
    together = place.first[0] == place.second[0]
    return " and ".join(
        each.req if together else f"{each.req} ({each.phase}, step {each.step})" for each in place.labels
    )


def _how(pair: TwinPair, judgement: Judgement[PairPlace], ranks: list[int]) -> str:
    checkpoint_index = judgement.checkpoint_index
    measured = sum(not np.isnan(distance[checkpoint_index]) for distance in pair.by_rank.values())
    some_ranks = f" on {ranks_named(ranks)}" if len(ranks) < measured else ""
    if pair.order.checkpoints[checkpoint_index].discrete:
        return f"make different choices{some_ranks}"
    noise = f" (rounding here is {percent(judgement.noise)})" if np.isfinite(judgement.size) else ""
    return f"differ by {percent(judgement.size)}{some_ranks}{noise}"


def _extent(judgement: Judgement[PairPlace]) -> list[str]:
    if judgement.lead:
        return [wide_lead(*judgement.lead)]
    if judgement.divergence and judgement.divergence.drift:
        return [drifts(*judgement.divergence.drift)]
    rows = len(judgement.divergence.pairs) if judgement.divergence else 0
    return [f"It shows there in {rows:,} rows."] * (rows > 1)


def _next_command(pair: TwinPair, twin: Twin, other: Twin, rank: int, folder: Path) -> str | None:
    dumps = [step.dump if (step := each.batch.steps.get(rank)) else None for each in (twin, other)]
    if not all(dumps):
        return deeper(pair.headers[rank])
    paths = [str(folder / Path(str(dump)).name) for dump in dumps]
    return shlex.join(["tapreport", "compare", *paths, "--pos", str(twin.pos), "--req", twin.req, "--req", other.req])
