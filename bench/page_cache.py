"""Puts files in the page cache just before a timed run. A host may evict idle pages while another command runs."""

from collections.abc import Iterable
from pathlib import Path


def warm(paths: Iterable[str]) -> None:
    """Reads those of `paths` that are files, and the files in those that are folders."""
    buffer = bytearray(1 << 22)
    for path in map(Path, paths):
        for file in filter(Path.is_file, path.iterdir() if path.is_dir() else [path]):
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass
