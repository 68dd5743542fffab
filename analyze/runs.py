"""Groups a folder's files into runs: one for each start of a server."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..tap.record import Header
from .errors import InputError
from .phrases import listed
from .pieces import Piece, cut, find_files

# Ranks finish warm-up together, but hosts' clocks differ.
_SAME_LAUNCH_SECONDS = 120


@dataclass
class Run:
    id: str
    started: float
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # by rank, in order

    @property
    def headers(self) -> dict[int, Header]:
        """Empty for a glm53 run."""
        firsts = {rank: pieces[0].header for rank, pieces in sorted(self.pieces.items())}
        return {rank: header for rank, header in firsts.items() if isinstance(header, Header)}

    @property
    def header(self) -> Header | None:
        return next(iter(self.headers.values()), None)

    @property
    def glm53_headers(self) -> dict[int, dict[str, Any]]:
        return {rank: p[0].header for rank, p in sorted(self.pieces.items()) if isinstance(p[0].header, dict)}

    @property
    def replicas(self) -> list[list[int]]:
        """The ranks that should be here, in groups that run the same steps."""
        if header := self.header:
            size = header.sizes.tp * header.sizes.pp
            replicas = max(each.sizes.dp for each in self.headers.values())
            return [list(range(replica * size, (replica + 1) * size)) for replica in range(replicas)]
        size = max((h["tp"] for h in self.glm53_headers.values() if isinstance(h.get("tp"), int)), default=0)
        absent = [rank for rank in range(min(size, 1024)) if rank not in self.pieces]  # a rank can be -1
        return [sorted([*self.pieces, *absent[: max(0, size - len(self.pieces))]])]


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


def open_tap(path: Path) -> Tap:
    cuts = {file: cut(file) for file in find_files(path)}
    pieces = [piece for found, _ in cuts.values() for piece in found]
    strays = {file: lines for file, (_, lines) in cuts.items() if lines}
    if strays and not pieces:
        raise InputError(f"no line of {listed(strays)} is a tap record")
    native = _native_runs(pieces)
    glm53 = _glm53_runs([piece for piece in pieces if not isinstance(piece.header, Header)])
    glm53_is_later = bool(native and glm53) and glm53[-1].started > native[-1].started
    unusable = [file for file, (found, _) in cuts.items() if not found]
    return Tap(native + glm53 if glm53_is_later else glm53 + native, strays, unusable)


def _native_runs(pieces: list[Piece]) -> list[Run]:
    segments: dict[tuple[str, int, int], Piece] = {}
    by_id: dict[str, Run] = {}
    for piece in sorted(pieces, key=lambda piece: piece.path.stat().st_size):  # of two copies, the longer wins
        if isinstance(header := piece.header, Header):
            segments[header.run, header.rank, header.segment] = piece
            by_id.setdefault(header.run, Run(header.run, header.started))
    for (run_id, rank, _), piece in sorted(segments.items(), key=lambda item: item[0]):
        by_id[run_id].pieces.setdefault(rank, []).append(piece)
    runs: list[Run] = []
    for run in sorted(by_id.values(), key=lambda run: run.started):
        if runs and _same_launch(runs[-1], run):
            runs[-1].pieces |= run.pieces
        else:
            runs.append(run)
    return runs


def _same_launch(earlier: Run, later: Run) -> bool:
    a, b = earlier.header, later.header
    if not (a and b and (a.run_is_per_host or b.run_is_per_host)) or earlier.pieces.keys() & later.pieces.keys():
        return False
    alike = (a.model, a.sizes.tp, a.sizes.pp) == (b.model, b.sizes.tp, b.sizes.pp)
    return alike and later.started - earlier.started < _SAME_LAUNCH_SECONDS


def _glm53_runs(pieces: list[Piece]) -> list[Run]:
    """glm53 has no run id, so runs are numbered from 1. A rank that missed a restart is placed by time."""
    by_rank = defaultdict(list)
    for piece in pieces:
        by_rank[piece.rank].append(piece)
    fullest = max(by_rank.values(), key=len, default=[])
    runs = [Run(str(number), piece.time or 0) for number, piece in enumerate(fullest, 1)]
    for rank, own in by_rank.items():
        free = runs
        for done, piece in enumerate(own, 1):
            candidates = free[: len(free) - (len(own) - done)]
            run = min(candidates, key=lambda run: abs(run.started - (piece.time or 0)))
            run.pieces[rank] = [piece]
            free = free[free.index(run) + 1 :]
    return runs
