"""The checksums that files already have: a zip member's CRC-32, and the name of a blob in the hub's cache."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tapreport.analyze.weights.files import File
from tapreport.analyze.weights.inventory import Checksum
from tapreport.analyze.weights.tiles import TILE_BYTES

from .archives import Storage

ZIP_CRC = "the CRC-32 that its zip gives"


def storage_checksum(file: File, storage: Storage, tensors: list[str]) -> Checksum:
    def holds() -> bool:
        crc = 0
        for block in _blocks(file, storage.offset(), storage.size):
            crc = zlib.crc32(block, crc)
        return crc == storage.crc

    return Checksum(file.name, tuple(tensors), storage.size, ZIP_CRC, holds)


def blob_checksum(file: File) -> Checksum | None:
    """A snapshot's files are links to blobs, each named by its SHA-256, or if it is small, as git names it."""
    path = Path(file.location.path)
    if file.location.remote or not path.is_symlink():
        return None
    blob = path.readlink()
    if blob.parent.name != "blobs" or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
        return None
    source = "the hash that names its blob in the hub's cache"
    return Checksum(file.name, (), file.size, source, partial(_has_hash, file, blob.name))


def _has_hash(file: File, expected: str) -> bool:
    digest = hashlib.sha256() if len(expected) == 64 else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    for block in _blocks(file, 0, file.size):
        digest.update(block)
    return digest.hexdigest() == expected


def _blocks(file: File, start: int, size: int) -> Iterator[bytes]:
    return (file.read(start + at, min(TILE_BYTES, size - at)) for at in range(0, size, TILE_BYTES))
