"""Ranged reads of local files and of URLs, which go through fsspec."""

import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tapreport.analyze.result.errors import InputError

from .findings import truncated

LFS_POINTER = b"version https://git-lfs"


def as_text(name: str) -> str:
    """Lone surrogates, which JSON and CSV cannot hold, become escapes."""
    return name.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class File:
    location: "Location"
    name: str
    size: int
    version: str  # changes when the file is written

    def read(self, start: int, length: int) -> bytes:
        data = self.location.read(start, length) if 0 < length <= self.size - start else b""
        if len(data) < length:
            raise truncated(self.name, min(self.size, start + len(data)), start + length)
        return data

    def head(self, length: int) -> bytes:
        return self.read(0, min(length, self.size))


@dataclass(frozen=True)
class Location:
    """A path or URL, where there may be a file, a folder or nothing."""

    shown: str
    path: str
    remote: Any = None  # an fsspec file system

    @classmethod
    def of(cls, given: str) -> "Location":
        if "://" not in given:
            return cls(as_text(given), str(Path(given)))
        try:
            from fsspec.core import url_to_fs  # type: ignore[import-untyped, unused-ignore]

            remote, path = url_to_fs(given)
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot open {given}: {error}. For s3://, run `pip install s3fs`") from None
        return cls(as_text(given), path.rstrip("/"), remote)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(
            posixpath.dirname(self.shown.rstrip("/")) or ".", posixpath.dirname(self.path) or ".", self.remote
        )

    def __truediv__(self, name: str) -> "Location":
        return Location(posixpath.join(self.shown, as_text(name)), posixpath.join(self.path, name), self.remote)

    def file(self, name: str | None = None) -> File | None:
        """The file here, if there is one. Findings call it `name`."""
        with self._explained():
            try:
                size, version = self._remote_facts() if self.remote else self._local_facts()
            except (FileNotFoundError, NotADirectoryError):
                return None
        return None if size is None else File(self, as_text(name or self.name), size, version)

    def names(self) -> list[str] | None:
        """What the folder here holds, if there is one."""
        with self._explained():
            if self.remote is None:
                return sorted(path.name for path in Path(self.path).iterdir()) if Path(self.path).is_dir() else None
            try:
                paths = {path.rstrip("/") for path in self.remote.ls(self.path, detail=False)}
            except FileNotFoundError:
                return None
            return None if paths == {self.path} else sorted(map(posixpath.basename, paths - {self.path}))

    def read(self, start: int, length: int) -> bytes:
        # Not mmap: a file that shrinks, or a network disk that fails, would end the process with SIGBUS.
        with self._explained():
            if self.remote:
                return bytes(self.remote.cat_file(self.path, start=start, end=start + length))
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, length, start)
                while len(data) < length and (more := os.pread(descriptor, length - len(data), start + len(data))):
                    data += more
                return data
            finally:
                os.close(descriptor)

    def _local_facts(self) -> tuple[int | None, str]:
        facts = Path(self.path).stat()
        if not stat.S_ISREG(facts.st_mode) and not stat.S_ISDIR(facts.st_mode):
            raise OSError("it is a pipe or a device, and must be a regular file")
        return facts.st_size if stat.S_ISREG(facts.st_mode) else None, f"{facts.st_ino} {facts.st_mtime_ns}"

    def _remote_facts(self) -> tuple[int | None, str]:
        facts = self.remote.info(self.path)
        version = facts.get("ETag") or facts.get("mtime") or facts.get("created")
        return facts["size"] if facts["type"] == "file" else None, str(version)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each fsspec backend has errors of its own
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise InputError(f"cannot read {self.shown}: {reason}") from None
