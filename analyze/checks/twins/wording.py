"""A split between twins, as a finding."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np

from tapreport.analyze.checks.base import deeper
from tapreport.analyze.checks.row_window import Judgement, within_rounding
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import agree_through, count, drifts, percent, ranks_named, why_unproved, wide_lead

from .blame import Blame
from .pair import PairPlace, Twin, TwinPair

_OLD_WEIGHTS = "A weight update could explain it: the cache of one may be partly from older weights."


def split_finding(
    pair: TwinPair, judgement: Judgement[PairPlace], ranks: list[int], blamed: Blame | None, folder: Path
) -> Finding:
    """A twin is `blamed` unless they differ only by rounding."""
    twin, other = (blamed.twin, blamed.other) if blamed else (pair.second, pair.first)
    distance, checkpoint_index = judgement.distance, judgement.checkpoint_index
    where = pair.order.locate(checkpoint_index, ~np.isnan(distance))
    differing, compared = pair.order.differing(distance), int((~np.isnan(distance)).sum())
    largest = float(np.nanmax(np.where([each.discrete for each in pair.order.checkpoints], 0, distance)))
    names = f"{_name(pair.first, pair.second)} and {_name(pair.second, pair.first)}"
    rank = ranks[0] if twin is pair.second else pair.counterparts[ranks[0]]
    evidence: dict[str, Any] = {
        "distance": judgement.size,
        "largest_distance": largest,
        "noise": judgement.noise,
        "rows": judgement.rows,
    }
    evidence |= {"differing": len(differing), "compared": compared, "checkpoints": differing[:40]}
    evidence |= {"other_step": other.step, "lockstep": pair.lockstep}
    fields: dict[str, Any] = {
        "step": twin.step,
        "rank": rank,
        "ranks": ranks,
        "req": twin.req,
        "other_req": other.req,
        "pos": twin.pos,
    }
    if blamed is None:
        message = f"{names} differ in {count(judgement.rows, 'row')}, and most by {percent(judgement.size)}."
        where["last_good"] = None
        title = f"twins round differently, most at {where['checkpoint']}"
        return Finding(
            "pair_split",
            "note",
            title,
            f"{message} {within_rounding(judgement)}",
            evidence=evidence,
            **fields,
            **where,
        )
    widest = f", the widest by {percent(largest)}" if np.isfinite(largest) else ""
    sentences = [
        f"{names} {agree_through(where['last_good'])}{_how(pair, judgement, ranks)}.",
        f"{len(differing)} of {count(compared, 'checkpoint')} differ{widest}.",
        *_extent(judgement),
        f"{twin.req} looks wrong: {blamed.why}." if blamed.why else "The tap cannot tell which one is wrong.",
    ]
    if judgement.is_fault and not (pair.doubtful and np.isfinite(judgement.size)):
        title, advice = f"twins split at {where['checkpoint']}", _next_command(pair, twin, other, rank, folder)
        return Finding(
            "pair_split", "fault", title, " ".join(sentences), evidence=evidence, next=advice, **fields, **where
        )
    sentences.append(
        _OLD_WEIGHTS if pair.doubtful else why_unproved(pair.headers[rank].moe, pair.headers[rank].quantized)
    )
    advice = (
        f"{shlex.join(['tapreport', 'reference', str(folder), '--req', twin.req])}, or send it again at VLLM_TAP=deep"
    )
    title = f"twins differ beyond rounding at {where['checkpoint']}"
    fields |= {"evidence": evidence, "next": advice, "missing_evidence": True}
    return Finding("unexplained", "note", title, " ".join(sentences), **fields, **where)


def _name(twin: Twin, other: Twin) -> str:
    return twin.req if twin.batch.places == other.batch.places else f"{twin.req} ({twin.phase}, step {twin.step})"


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
