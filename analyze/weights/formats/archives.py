"""The two containers that torch.save has written: a zip, and before torch 1.6 a row of pickles."""

import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.dtypes import BY_NAME, Dtype
from tapreport.analyze.weights.findings import DamageError, corrupt, truncated

from .pickles import PERSISTENT, Inert, refuse_large, unpickle
from .window import Window

ZIP = b"PK\x03\x04"
_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


@dataclass(frozen=True)
class Storage:
    size: int
    offset: Callable[[], int]  # in the file
    crc: int = 0  # 0 where torch was told not to compute it


@dataclass(frozen=True)
class Archive:
    value: Any
    storages: dict[str, Storage]


def is_archive(head: bytes) -> bool:
    return head.startswith(ZIP) or (head.startswith(b"\x80") and _LEGACY in head[:32])


def storage_dtype(storage: Inert) -> Dtype | None:
    kind = storage.args[1].name.rpartition(".")[2].removesuffix("Storage")
    return BY_NAME.get(_STORAGE_DTYPES.get(kind, ""))


def is_storage(value: Any) -> bool:
    args = value.args if isinstance(value, Inert) and value.name == PERSISTENT else None
    return isinstance(args, tuple) and [type(arg) for arg in args[:5]] == [str, Inert, str, str, int]


def open_archive(window: Window) -> Archive:
    head = window.at(0, 32)
    if not is_archive(head):
        where = f" at byte {window.start:,}" if window.start else ""
        raise corrupt(window.file.name, f"does not hold what torch.save writes{where}")
    return _open_zip(window) if head.startswith(ZIP) else _open_legacy(window)


def _open_zip(window: Window) -> Archive:
    name = window.file.name
    try:
        with zipfile.ZipFile(window) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "data.pkl" not in members:
                raise corrupt(name, "is a zip without torch's data.pkl")
            refuse_large(name, members["data.pkl"].file_size)
            pickled = _read_member(window, archive, members["data.pkl"])
            if "byteorder" in members and members["byteorder"].file_size == len("big"):
                raise InputError(f"{name} is big-endian, which is not supported")
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError, struct.error) as error:
        if b"PK\x05\x06" not in window.at(max(0, window.length - 1024), 1024) and window.length == window.file.size:
            raise DamageError("truncated_shard", name, "is cut short: the zip directory at its end is gone") from None
        raise corrupt(name, f"has a damaged zip: {error}") from None
    stored = {key.removeprefix("data/"): member for key, member in members.items() if key.startswith("data/")}
    if any(member.compress_type != zipfile.ZIP_STORED for member in stored.values()):
        raise InputError(f"{name} was zipped again with compression: load it and save it with torch.save")
    storages = {
        key: Storage(item.file_size, cache(partial(_data_offset, window, item)), item.CRC)
        for key, item in stored.items()
    }
    return Archive(unpickle(pickled, name)[0], storages)


def _read_member(window: Window, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if not member.CRC and member.compress_type == zipfile.ZIP_STORED:  # zipfile would call that a mismatch
        return window.at(_data_offset(window, member) - window.start, member.file_size)
    with archive.open(member) as stream:
        return stream.read(member.file_size)


def _data_offset(window: Window, member: zipfile.ZipInfo) -> int:
    header = window.at(member.header_offset, 30)
    if len(header) < 30 or not header.startswith(ZIP):
        raise corrupt(window.file.name, f"has a damaged zip entry at byte {window.start + member.header_offset:,}")
    offset: int = member.header_offset + 30 + sum(struct.unpack_from("<HH", header, 26))
    if offset + member.file_size > window.length:
        raise corrupt(window.file.name, "has a zip entry that runs past its end")
    return window.start + offset


def _open_legacy(window: Window) -> Archive:
    name = window.file.name
    (_, _, system, value, keys), at = _leading_pickles(window, 5)
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise InputError(f"{name} is big-endian, which is not supported")
    sizes = _storage_sizes(value)
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in sizes for key in keys):
        raise corrupt(name, "lists storages that its tensors do not describe")
    storages = {}
    for key in keys:  # each is its length in 8 bytes, then its data
        storages[key] = Storage(sizes[key], partial(int, window.start + at + 8))
        at += 8 + sizes[key]
    if at > window.length:
        raise truncated(name, window.length, at)
    return Archive(value, storages)


def _leading_pickles(window: Window, count: int) -> tuple[list[Any], int]:
    """Nothing says where they end, so ever longer heads of the file are tried."""
    length = 1 << 20
    while True:
        head, values, at = window.at(0, length), [], 0
        try:
            for _ in range(count):
                value, at = unpickle(head, window.file.name, at)
                values.append(value)
            return values, at
        except DamageError as damage:
            if damage.kind != "truncated_shard" or length >= window.length:
                raise
        length *= 4
        refuse_large(window.file.name, length)


def _storage_sizes(root: Any) -> dict[str, int]:
    sizes, seen, waiting = {}, set(), [root]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_storage(value) and (dtype := storage_dtype(value)):
            sizes[value.args[2]] = max(0, value.args[4]) * dtype.size
        elif isinstance(value, Inert):
            waiting += [value.args, value.state, value.items]
        elif isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
    return sizes
