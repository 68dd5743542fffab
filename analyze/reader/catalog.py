"""The runs in a folder that is being written. Each file's header is read once."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tapreport.analyze.result.errors import InputError, VanishedError
from tapreport.tap.format.records import EVIDENCE, LOST_MARK

from .discover import walk
from .lines import why_unusable
from .runs import Run, own_runs
from .segments import Segment, first_segment

_RESCAN_SECONDS = 1.0  # for what a folder's time of change does not show, such as a new subfolder's files
_HEADER_SECONDS = 10.0  # for which a file without a header may be one that is just being created
_IDENTITY_BYTES = 256  # of a header: its run and its rank


@dataclass
class _File:
    identity: tuple[int, bytes]
    size: int
    since: float  # when it was first seen
    segment: Segment | None = None
    problem: str | None = None


class Catalog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, _File] = {}
        self._scanned, self._folders = -_RESCAN_SECONDS, {folder: 0}
        self._is_stale = True
        self.runs: list[Run] = []  # without their evidence, whose steps the other files have too
        self.scans = 0

    @property
    def problems(self) -> list[str]:
        """Why each file that cannot be followed cannot."""
        return [file.problem for file in self._files.values() if file.problem]

    def has(self, segment: Segment) -> bool:
        """Whether its file was still there at the last look, and not another by its name."""
        file = self._files.get(segment.path)
        return bool(file and file.segment and file.segment.header == segment.header)

    def look_again(self) -> None:
        self._is_stale = True

    def refresh(self) -> None:
        now, folders = time.monotonic(), {folder: _changed(folder) for folder in self._folders}
        if not self._is_stale and folders == self._folders and now - self._scanned < _RESCAN_SECONDS:
            return
        self._scanned, self._is_stale, before = now, False, self._segments()
        paths = [path for path in walk(self._folder) if path.suffix == ".jsonl"] if self._folder.is_dir() else []
        self._files = {path: file for path in paths if (file := self._look_at(path, now))}
        self._folders = {each: folders.get(each, 0) for each in {self._folder, *(path.parent for path in paths)}}
        self.scans += 1
        if (segments := self._segments()) != before:
            with suppress(VanishedError):
                self.runs = own_runs(segments)

    def _segments(self) -> list[Segment]:
        return [file.segment for file in self._files.values() if file.segment and file.segment.holds != EVIDENCE]

    def _look_at(self, path: Path, now: float) -> _File | None:
        try:
            with path.open("rb", buffering=0) as raw:
                status = os.fstat(raw.fileno())
                identity = status.st_ino, raw.read(_IDENTITY_BYTES)
        except FileNotFoundError:
            return None
        except OSError as error:
            return _File((0, b""), 0, now, problem=f"cannot read {path}: {error.strerror}")
        file = self._files.get(path)
        if file is None or file.identity != identity or (file.segment and status.st_size < file.segment.start):
            file = _File(identity, -1, now)
        has_grown, file.size = status.st_size != file.size, status.st_size
        if file.segment is None and (has_grown or file.problem is None):
            self._read_header(path, file, now)
        return file

    def _read_header(self, path: Path, file: _File, now: float) -> None:
        try:
            file.segment, file.problem = first_segment(path), None
            if file.segment is None and (now - file.since > _HEADER_SECONDS or path.name.endswith(LOST_MARK)):
                file.problem = why_unusable(path)
        except VanishedError:
            pass
        except InputError as error:
            file.problem = str(error)
        self._is_stale |= not (file.segment or file.problem)


def _changed(folder: Path) -> int:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return 0
