"""Unpacks the wanted members of a tar or zip file, within the limits that docs/files.md states.

They get numbers for names, in a private folder, so no member's name reaches the disk.
"""

import io
import shutil
import stat
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, Self

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import shortened
from tapreport.analyze.result.text_file import FREE_EXPANSION, MOST_EXPANSION, open_bytes

MOST_MEMBERS = 100_000
_LONGEST_TAR_HEADER = 1 << 20  # tarfile reads a member's extended header whole
_CHUNK = 1 << 20
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RecursionError)

Wanted = Callable[[str], object]  # by a file's name


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    is_link: bool
    open: Callable[[], AbstractContextManager[IO[bytes]]] | None  # None unless it is a regular file


class Unpacked:
    def __init__(self, archive: Path) -> None:
        self._archive, self._folder = archive, Path(tempfile.mkdtemp(prefix="tapreport-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._room = FREE_EXPANSION + MOST_EXPANSION * archive.stat().st_size
        self.files: dict[Path, Path] = {}

    def read(self, is_zip: bool, wanted: Wanted) -> None:
        with self._archive.open("rb") as raw:
            found = _zip_members(raw) if is_zip else _tar_members(raw, self._room)
            for number, member in enumerate(found):
                parts = self._checked(number, member)
                if member.open and parts and wanted(parts[-1]) and not any(part.startswith(".") for part in parts):
                    self.files[self._archive.joinpath(*parts)] = self._folder / str(number)
                    with member.open() as source, (self._folder / str(number)).open("wb") as target:
                        shutil.copyfileobj(source, target, _CHUNK)

    def _checked(self, number: int, member: _Member) -> tuple[str, ...]:
        """The parts of its name. Both libraries stop reading a member at the size that it states."""
        path, name = PurePosixPath(member.name.replace("\\", "/")), repr(shortened(member.name, 200))
        self._room -= max(member.size, 0)
        if number >= MOST_MEMBERS:
            raise _Refusal(f"has more than the limit of {MOST_MEMBERS:,} members")
        if self._room < 0:
            raise _too_large()
        if path.is_absolute() or ".." in path.parts or PureWindowsPath(member.name).is_absolute():
            raise _Refusal(f"has a member whose name leads out of it, {name}: pack the folder by a relative path")
        if member.is_link:
            raise _Refusal(f"has a link, {name}: pack what it leads to, as `tar -h --hard-dereference` does")
        return path.parts


class _Refusal(Exception):
    pass


def _too_large() -> _Refusal:
    return _Refusal(f"expands to over {MOST_EXPANSION} times its size: if it is a tap, unpack it")


def unpack(archive: Path, is_zip: bool, wanted: Wanted) -> Unpacked:
    unpacked = Unpacked(archive)
    try:
        unpacked.read(is_zip, wanted)
    except _Refusal as refusal:
        raise InputError(
            f"{archive} {refusal}", "the archive is past a limit, or has a link or an unsafe name"
        ) from None
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # the disk's, and not the archive's
            raise
        cause = "it is cut short" if isinstance(error, EOFError) else error
        raise InputError(f"{archive} is a damaged archive: {cause}. Copy it again", "the archive is damaged") from None
    return unpacked


def _zip_members(raw: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(raw) as archive:
        for info in archive.infolist():
            opener = None if info.is_dir() else partial(_open_zipped, archive, info)
            yield _Member(info.filename, info.file_size, stat.S_ISLNK(info.external_attr >> 16), opener)


def _open_zipped(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    if info.flag_bits & 1:
        raise _Refusal("is encrypted: unpack it")
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others expand without a bound
        raise _Refusal("is compressed, and not with deflate: unpack it")
    if info.header_offset < 0:
        raise zipfile.BadZipFile("its start is missing")
    return archive.open(info)


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile takes a header that is damaged or missing for the archive's end."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
        if len(buf) < tarfile.BLOCKSIZE:
            raise EOFError
        try:
            info = super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            raise ValueError(error) if any(buf) else error from None
        if info.size < 0 or (info.type in b"xgXLK" and info.size > _LONGEST_TAR_HEADER):
            raise ValueError("a member's header has an impossible size")
        return info


class _Bounded(io.RawIOBase):
    def __init__(self, stream: io.BufferedIOBase, room: int) -> None:
        self._stream, self._room = stream, room

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(buffer)
        self._room -= size
        if self._room < 0:
            raise _too_large()
        return size


def _tar_members(raw: "io.BufferedReader[Any]", room: int) -> Iterator[_Member]:
    stream = io.BufferedReader(_Bounded(open_bytes(raw), room), _CHUNK)
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictTarInfo, errors="replace") as archive:
        for info in archive:
            opener: Any = partial(archive.extractfile, info) if info.isfile() else None
            yield _Member(info.name, info.size, info.issym() or info.islnk(), opener)
    while stream.read(_CHUNK):  # gzip's checksum is at its end
        pass
