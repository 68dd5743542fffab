"""Groups glm53 segments into runs. The format has no run id, so times and request ids decide."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tapreport.analyze.reader.runs import Run, fullest_copy
from tapreport.analyze.reader.segments import MOST_RANKS, Segment

# Ranks that served the same request ids are of one run, unless no wrong clock explains their times.
_WORST_CLOCK_SECONDS = 3600


@dataclass(frozen=True)
class FirstStep:
    """A segment's first step, which is all that tells its run from another."""

    step: str
    time: float
    reqs: frozenset[str]


def describe_first_step(fields: dict[str, Any]) -> FirstStep:
    rows = fields["rows"] if isinstance(fields["rows"], list) else []
    reqs = frozenset(str(row.get("req")) for row in rows if isinstance(row, dict))
    time = fields.get("t")
    return FirstStep(str(fields["step"]), time if isinstance(time, int | float) and abs(time) < 1e18 else 0, reqs)


def rank_of(path: Path, fields: dict[str, Any]) -> int:
    """Ranks that could not tell their number all call themselves -1, so a file that was renamed knows better."""
    if named := re.search(r"tap-rank(-?\d{1,9})(?!\d)", path.name):
        return int(named[1])
    rank = fields.get("rank")
    return rank if type(rank) is int and abs(rank) < MOST_RANKS else 0


def group_runs(segments: list[Segment]) -> list[Run]:
    """Runs are numbered from 1. A rank that missed a restart is placed by time."""
    by_rank = _histories(segments)
    fullest = max(by_rank.values(), key=len, default=[])
    runs = [Run("", started) for started in _start_times(fullest)]
    strangers: list[Run] = []
    for rank, own in sorted(by_rank.items(), key=lambda item: item[1] is not fullest):
        free = runs
        for done, (segment, started) in enumerate(zip(own, _start_times(own), strict=True), 1):
            candidates = free[: len(free) - (len(own) - done)]
            nearest = min(candidates, key=lambda run: abs(run.started - started))
            free = free[free.index(nearest) + 1 :]
            if not (home := next((run for run in (nearest, *strangers) if _belongs(segment, run)), None)):
                strangers.append(home := Run("", started))
            home.segments[rank] = [segment]
    if strangers:
        runs = sorted([*strangers, *filter(lambda run: run.segments, runs)], key=lambda run: run.started)
    return [
        replace(run, id=str(number), replicas=[_ranks(run)], foreign=segments[0].foreign)
        for number, run in enumerate(runs, 1)
    ]


def _histories(segments: list[Segment]) -> dict[int, list[Segment]]:
    """Each rank's segments, oldest first, and each once."""
    copies = defaultdict(list)
    for segment in segments:
        copies[segment.rank, segment.start, repr(segment.foreign_header), segment.first_step].append(segment)
    files: dict[tuple[int, Path], list[Segment]] = defaultdict(list)
    for segment in sorted(map(fullest_copy, copies.values()), key=lambda segment: segment.start):
        files[segment.rank, segment.path].append(segment)
    by_rank: dict[int, list[Segment]] = defaultdict(list)
    for (rank, _), own in sorted(files.items(), key=lambda item: _start_times(item[1])[0]):
        by_rank[rank] += own
    return by_rank


def _start_times(segments: list[Segment]) -> list[float]:
    """A server that ran no step is dated like the one before it."""
    times = [0.0]
    for segment in segments:
        times.append(segment.first_step.time if segment.first_step else times[-1])
    return times[1:]


def _belongs(segment: Segment, run: Run) -> bool:
    mine = segment.first_step
    theirs = next((own[0].first_step for own in run.segments.values() if own[0].first_step), None)
    if segment.rank in run.segments:
        return False
    if not (mine and theirs and mine.step == theirs.step):
        return True
    other_requests = mine.reqs and theirs.reqs and mine.reqs.isdisjoint(theirs.reqs)
    return not other_requests and abs(mine.time - theirs.time) < _WORST_CLOCK_SECONDS


def _ranks(run: Run) -> list[int]:
    """Those that should be there. A rank can be -1."""
    size = max((h["tp"] for h in run.foreign_headers.values() if isinstance(h.get("tp"), int)), default=0)
    absent = [rank for rank in range(min(size, 1024)) if rank not in run.segments]
    return sorted([*run.segments, *absent[: max(0, size - len(run.segments))]])
