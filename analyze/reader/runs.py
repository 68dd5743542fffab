"""Groups a folder's files into runs: one for each start of a server."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import listed, ranks_named
from tapreport.tap.format.records import EVIDENCE, JOURNAL, OFF, Header
from tapreport.tap.format.step_range import join_stretches

from .discover import find_files
from .foreign import Fields, ForeignFormat
from .lines import open_file, why_unusable
from .segments import Segment, find_segments

# Ranks finish warm-up together, but hosts' clocks differ.
_SAME_LAUNCH_SECONDS = 120
_HEADER_KEYS = ("level", "model", "dtype", "device", "sizes", "versions", "engine")
ENDLESS = sys.maxsize
_ENGINE_TITLES = {"vllm": "vLLM"}


@dataclass
class Run:
    id: str
    started: float
    segments: dict[int, list[Segment]] = field(default_factory=dict)  # by rank: evidence, then the rest in order
    replicas: list[list[int]] = field(default_factory=list)  # the ranks that should be here, by replica
    foreign: ForeignFormat | None = None

    @property
    def paths(self) -> set[Path]:
        return {segment.path for segments in self.segments.values() for segment in segments}

    @property
    def headers(self) -> dict[int, Header]:
        """Empty for a run in another recorder's format."""
        firsts = {rank: next((s for s in own if s.holds != EVIDENCE), own[0]) for rank, own in self.segments.items()}
        return {rank: first.header for rank, first in sorted(firsts.items()) if first.header}

    @property
    def header(self) -> Header | None:
        return next(iter(self.headers.values()), None)

    @property
    def foreign_headers(self) -> dict[int, Fields]:
        return {rank: own[0].foreign_header for rank, own in sorted(self.segments.items()) if own[0].foreign}

    def removed(self, rank: int) -> list[tuple[int, int]]:
        """The first and the last step of each stretch that the rank's disk budget took."""
        header = self.segments[rank][-1].header
        return header.removed if header else []

    def switched_off(self, rank: int) -> list[tuple[int, int]]:
        """The same for each stretch in which the rank was asked not to record. The last may be ENDLESS."""
        headers = [each.header for each in self.segments[rank] if each.header and each.holds != EVIDENCE]
        ends = [following.first_step - 1 for following in headers[1:]] + [ENDLESS]
        return [
            (h.first_step, end) for h, end in zip(headers, ends, strict=False) if h.level == OFF and h.first_step <= end
        ]

    def left_out(self, rank: int) -> list[tuple[int, int]]:
        """Both kinds of stretch, joined where they touch."""
        return join_stretches([*self.removed(rank), *self.switched_off(rank)])

    def describe(self) -> dict[str, Any]:
        """What every command's JSON says of a run."""
        facts = {name: getattr(header, name) for name in _HEADER_KEYS} if (header := self.header) else {}
        return {"id": self.id, "ranks": sorted(self.segments), **facts}

    @property
    def summary(self) -> str:
        facts = [self.foreign.name] if self.foreign else []
        if header := self.header:
            facts += [header.model, header.dtype, header.level]
            if (engine := header.engine_name) and (version := header.versions.get(engine)):
                facts.append(f"{_ENGINE_TITLES.get(engine, engine)} {version}")
        return " · ".join([*facts, ranks_named(sorted(self.segments))])


@dataclass(frozen=True)
class Tap:
    runs: list[Run]  # the latest last
    stray_lines: dict[Path, int]  # lines that belong to no run, by file
    unusable: list[Path]  # files with no header and no step

    def choose(self, run_id: str | None) -> Run | None:
        if run_id is None:
            return self.runs[-1] if self.runs else None
        matches = [run for run in self.runs if run.id == run_id] or [run for run in self.runs if run_id in run.id]
        if len(matches) != 1:
            known = listed((run.id for run in self.runs), 20) or "none"
            raise InputError(f"--run {run_id} matches {len(matches)} runs. The runs here: {known}")
        return matches[0]


def open_tap(path: Path, formats: Sequence[ForeignFormat] = (), thorough: bool = False) -> Tap:
    """`formats` are those to read beside our own. `thorough` reads every line in search of headers."""
    files = find_segments(find_files(path), formats, thorough)
    segments = [segment for found in files.values() for segment in found.segments]
    strays = {file: found.strays for file, found in files.items() if found.strays}
    if strays and not segments:
        raise InputError(why_unusable(next(iter(strays))))
    by_format = [each.group_runs([segment for segment in segments if segment.foreign is each]) for each in formats]
    by_format = sorted(filter(None, [*by_format, own_runs(segments)]), key=lambda runs: runs[-1].started)
    runs = [run for own in by_format for run in own]
    # Subfolders may hold more ranks of the folder's own runs. A run that lies wholly in one is read only on request.
    top = path if path.is_dir() else Path(os.path.commonpath([file.parent for file in files] or [path]))
    runs.sort(key=lambda run: any(file.parent == top for file in run.paths))
    return Tap(runs, strays, [file for file, found in files.items() if not found.segments])


def fullest_copy(copies: list[Segment]) -> Segment:
    """Of a segment that was copied twice, the later copy is the longer."""

    def size(segment: Segment) -> int:
        with open_file(segment.path) as file:
            return (file.seek(0, 2) if segment.end is None else segment.end) - segment.start

    return max(copies, key=size) if len(copies) > 1 else copies[0]


def own_runs(segments: list[Segment]) -> list[Run]:
    copies = defaultdict(list)
    by_id: dict[str, Run] = {}
    for segment in segments:
        if header := segment.header:
            # A folder that was copied while a segment was thinned has that segment twice, and the journal goes further.
            number = header.first_step if header.holds == EVIDENCE else header.segment
            copies[header.run, header.rank, header.holds != EVIDENCE, number, header.holds != JOURNAL].append(segment)
            by_id.setdefault(header.run, Run(header.run, header.started))
    for (run_id, rank, *_), alike in sorted(copies.items(), key=lambda item: item[0]):
        by_id[run_id].segments.setdefault(rank, []).append(fullest_copy(alike))
    runs: list[Run] = []
    for run in sorted(by_id.values(), key=lambda run: run.started):
        if runs and _same_launch(runs[-1], run):
            runs[-1].segments |= run.segments
        else:
            runs.append(run)
    return [replace(run, replicas=_replicas(list(run.headers.values()))) for run in runs]


def _replicas(headers: list[Header]) -> list[list[int]]:
    size = headers[0].sizes.tp * headers[0].sizes.pp
    return [list(range(dp * size, (dp + 1) * size)) for dp in range(max(header.sizes.dp for header in headers))]


def _same_launch(earlier: Run, later: Run) -> bool:
    a, b = earlier.header, later.header
    if not (a and b and (a.run_is_per_host or b.run_is_per_host)) or earlier.segments.keys() & later.segments.keys():
        return False
    alike = (a.model, a.sizes.tp, a.sizes.pp) == (b.model, b.sizes.tp, b.sizes.pp)
    return alike and later.started - earlier.started < _SAME_LAUNCH_SECONDS
