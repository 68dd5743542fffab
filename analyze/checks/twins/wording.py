"""A split between twins, as a finding."""

import shlex
from pathlib import Path

import numpy as np

from tapreport.analyze.checks.base import deeper
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import agree_through, count, percent, ranks_named
from tapreport.tap.noise.bounds import Noise

from .blame import Blame
from .pair import Twin, TwinPair


def split_finding(
    pair: TwinPair, checkpoint_index: int, ranks: list[int], noise: Noise, blamed: Blame | None, folder: Path
) -> Finding:
    """A fault if a twin is `blamed`, and otherwise a note."""
    twin, other = (blamed.twin, blamed.other) if blamed else (pair.second, pair.first)
    where = pair.order.locate(checkpoint_index, ~np.isnan(pair.distance))
    differing = pair.order.differing(pair.distance)
    size, largest = float(pair.distance[checkpoint_index]), float(np.nanmax(pair.distance))
    through = agree_through(where["last_good"])
    measured = sum(not np.isnan(distance[checkpoint_index]) for distance in pair.by_rank.values())
    some_ranks = f" on {ranks_named(ranks)}" if len(ranks) < measured else ""
    widest = f", the widest by {percent(largest)}" if np.isfinite(largest) else ""
    how = f"differ by {percent(size)}{some_ranks}{_allowance(pair, size, noise) if blamed else ''}"
    if pair.order.checkpoints[checkpoint_index].discrete:
        how = f"make different choices{some_ranks}"
    sentences = [
        f"{_name(pair.first, pair.second)} and {_name(pair.second, pair.first)} {through}{how}.",
        f"{len(differing)} of {count(pair.compared, 'checkpoint')} differ{widest}.",
    ]
    if blamed:
        told = f"{twin.req} looks wrong: {blamed.why}." if blamed.why else "The tap cannot tell which one is wrong."
        sentences.append(told)
    elif noise.caveat and largest > noise.tight:
        sentences.append(f"That cannot be told from rounding here, because {noise.caveat}.")
    else:
        sentences.append("That is within rounding.")
    rank = ranks[0] if twin is pair.second else pair.counterparts[ranks[0]]
    return Finding(
        "pair_split",
        "fault" if blamed else "note",
        f"twins {'split' if blamed else 'round differently'} at {where['checkpoint']}",
        " ".join(sentences),
        step=twin.step,
        rank=rank,
        ranks=ranks,
        req=twin.req,
        other_req=other.req,
        pos=twin.pos,
        evidence={
            "distance": size,
            "largest_distance": largest,
            "differing": len(differing),
            "compared": pair.compared,
            "checkpoints": differing[:40],
            "other_step": other.step,
            "lockstep": pair.lockstep,
        },
        next=_next_command(pair, twin, other, rank, folder) if blamed else None,
        **where,
    )


def _name(twin: Twin, other: Twin) -> str:
    return twin.req if twin.batch is other.batch else f"{twin.req} ({twin.phase}, step {twin.step})"


def _allowance(pair: TwinPair, size: float, noise: Noise) -> str:
    if np.isinf(size) or np.isinf(noise.first_bound(pair.lockstep)):
        return ""
    if size == pair.distance[(pair.distance > 0).argmax()] > noise.first_bound(pair.lockstep):
        return f" (rounding here stays under {percent(noise.first_bound(pair.lockstep))})"
    return f" (rounding here stays under {percent(noise.gross)} at every checkpoint)" if size > noise.gross else ""


def _next_command(pair: TwinPair, twin: Twin, other: Twin, rank: int, folder: Path) -> str | None:
    dumps = [step.dump if (step := each.batch.steps.get(rank)) else None for each in (twin, other)]
    if not all(dumps):
        return deeper(pair.headers[rank])
    paths = [str(folder / Path(str(dump)).name) for dump in dumps]
    return shlex.join(["tapreport", "compare", *paths, "--pos", str(twin.pos), "--req", twin.req, "--req", other.req])
