"""Groups a folder's files into runs: one for each start of a server."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..tap.record import Header
from .errors import InputError
from .folders import find_files
from .lines import open_file, why_unusable
from .phrases import listed
from .pieces import Piece, cut_files

# Ranks finish warm-up together, but hosts' clocks differ.
_SAME_LAUNCH_SECONDS = 120
# glm53 ranks that served the same request ids are of one run, unless no wrong clock explains their times.
_WORST_CLOCK_SECONDS = 3600


@dataclass
class Run:
    id: str
    started: float
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # by rank, in order

    @property
    def paths(self) -> set[Path]:
        return {piece.path for pieces in self.pieces.values() for piece in pieces}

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


def open_tap(path: Path, thorough: bool = False) -> Tap:
    """`thorough` reads every line in search of headers."""
    cuts = cut_files(find_files(path), thorough)
    pieces = [piece for cut in cuts.values() for piece in cut.pieces]
    strays = {file: cut.strays for file, cut in cuts.items() if cut.strays}
    if strays and not pieces:
        raise InputError(why_unusable(next(iter(strays))))
    native = _native_runs(pieces)
    glm53 = _glm53_runs([piece for piece in pieces if not isinstance(piece.header, Header)])
    glm53_is_later = bool(native and glm53) and glm53[-1].started > native[-1].started
    runs = native + glm53 if glm53_is_later else glm53 + native
    # Subfolders may hold more ranks of the folder's own runs. A run that lies wholly in one is read only on request.
    runs.sort(key=lambda run: any(file.parent == path for file in run.paths))
    unusable = [file for file, cut in cuts.items() if not cut.pieces]
    return Tap(runs, strays, unusable)


def _fullest(copies: list[Piece]) -> Piece:
    """Of a piece that was copied twice, the later copy is the longer."""

    def size(piece: Piece) -> int:
        with open_file(piece.path) as file:
            return (file.seek(0, 2) if piece.end is None else piece.end) - piece.start

    return max(copies, key=size) if len(copies) > 1 else copies[0]


def _native_runs(pieces: list[Piece]) -> list[Run]:
    copies = defaultdict(list)
    by_id: dict[str, Run] = {}
    for piece in pieces:
        if isinstance(header := piece.header, Header):
            copies[header.run, header.rank, header.segment].append(piece)
            by_id.setdefault(header.run, Run(header.run, header.started))
    for (run_id, rank, _), alike in sorted(copies.items(), key=lambda item: item[0]):
        by_id[run_id].pieces.setdefault(rank, []).append(_fullest(alike))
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
    by_rank = _glm53_histories(pieces)
    fullest = max(by_rank.values(), key=len, default=[])
    runs = [Run("", started) for started in _start_times(fullest)]
    strangers: list[Run] = []
    for rank, own in sorted(by_rank.items(), key=lambda item: item[1] is not fullest):
        free = runs
        for done, (piece, started) in enumerate(zip(own, _start_times(own), strict=True), 1):
            candidates = free[: len(free) - (len(own) - done)]
            nearest = min(candidates, key=lambda run: abs(run.started - started))
            free = free[free.index(nearest) + 1 :]
            if not (home := next((run for run in (nearest, *strangers) if _belongs(piece, run)), None)):
                strangers.append(home := Run("", started))
            home.pieces[rank] = [piece]
    if strangers:
        runs = sorted([*strangers, *filter(lambda run: run.pieces, runs)], key=lambda run: run.started)
    return [replace(run, id=str(number)) for number, run in enumerate(runs, 1)]


def _glm53_histories(pieces: list[Piece]) -> dict[int, list[Piece]]:
    """Each rank's pieces, oldest first, and each once."""
    copies = defaultdict(list)
    for piece in pieces:
        copies[piece.rank, piece.start, repr(piece.header), piece.opening].append(piece)
    files: dict[tuple[int, Path], list[Piece]] = defaultdict(list)
    for piece in sorted(map(_fullest, copies.values()), key=lambda piece: piece.start):
        files[piece.rank, piece.path].append(piece)
    by_rank: dict[int, list[Piece]] = defaultdict(list)
    for (rank, _), own in sorted(files.items(), key=lambda item: _start_times(item[1])[0]):
        by_rank[rank] += own
    return by_rank


def _start_times(pieces: list[Piece]) -> list[float]:
    """A server that ran no step is dated like the one before it."""
    times = [0.0]
    for piece in pieces:
        times.append(piece.opening.time if piece.opening else times[-1])
    return times[1:]


def _belongs(piece: Piece, run: Run) -> bool:
    mine = piece.opening
    theirs = next((own[0].opening for own in run.pieces.values() if own[0].opening), None)
    if piece.rank in run.pieces:
        return False
    if not (mine and theirs and mine.step == theirs.step):
        return True
    other_requests = mine.reqs and theirs.reqs and mine.reqs.isdisjoint(theirs.reqs)
    return not other_requests and abs(mine.time - theirs.time) < _WORST_CLOCK_SECONDS
