"""torch.distributed.checkpoint, Megatron's torch_dist included. `.metadata` says which file holds each chunk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.dtypes import BY_NAME, Dtype, opaque
from tapreport.analyze.weights.files import File
from tapreport.analyze.weights.findings import DamageError, corrupt, truncated
from tapreport.analyze.weights.inventory import LOST, Checksum, Weights
from tapreport.analyze.weights.tensor import Chunk, Tensor, TensorLayout, is_index
from tapreport.analyze.weights.tiles import Box, Index

from .archives import is_archive
from .chunked import add_chunked
from .digests import ZIP_CRC
from .pickles import Inert, refuse_large, unpickle
from .safetensors import is_safetensors, read_safetensors
from .shards import find_shard
from .torch_save import is_extra_state, read_torch
from .window import Window

NEWEST_VERSION = 1


@dataclass(frozen=True)
class _Stored:
    file: str
    offset: int
    length: int
    transformed: bool


@dataclass(frozen=True)
class _Entry:
    path: tuple[str, ...]
    dtype: str
    shape: Index
    chunks: list[tuple[Box, _Stored]]


def read_dcp(weights: Weights, metadata: list[str], has_common: bool) -> None:
    weights.format = "torch.distributed.checkpoint"
    entries: dict[str, _Entry | None] = {}
    stored: list[_Stored] = []
    for name in metadata:
        try:
            listed, places = _read_metadata(find_shard(weights, name))
        except DamageError as damage:
            weights.findings.append(damage.finding())
            continue
        stored += places
        for key, entry in listed:
            if (known := entries.setdefault(key, entry)) and entry and known is not entry:
                known.chunks.extend(entry.chunks)
        weights.index = name
    files = _data_files(weights, stored)
    for key, entry in entries.items():
        if entry is None or is_extra_state(key):
            weights.skipped += 1
        else:
            add_chunked(weights, tensor := _tensor(key, entry, files), weights.index or ".metadata")
            weights.checksums += [
                Checksum(at.file, (key,), at.length, ZIP_CRC, partial(_crc_holds, files[at.file], at))
                for _, at in (() if tensor.unreadable else entry.chunks)
            ]
    weights.megatron_args = _megatron_args(weights) if has_common else {}


def _read_metadata(file: File) -> tuple[list[tuple[str, _Entry | None]], list[_Stored]]:
    refuse_large(file.name, file.size)
    root, _ = unpickle(file.head(file.size), file.name)
    try:
        version = root.field("version")
        if isinstance(version, str) and int(version.partition(".")[0]) > NEWEST_VERSION:
            raise InputError(
                f"{file.location.shown} is in format {version}, which is newer than this tapreport: upgrade it"
            )
        places = {_place_key(key): _stored(info) for key, info in root.field("storage_data").items()}
        return list(_entries(root, places)), list(places.values())
    except (AttributeError, LookupError, TypeError, ValueError):
        raise corrupt(file.name, "does not describe a distributed checkpoint, or omits where a chunk lies") from None


def _checked(value: Any) -> Index:
    if not is_index(value):
        raise ValueError("not a shape")
    return tuple(value)


def _place_key(key: Inert) -> tuple[str, Index | None]:
    return key.field("fqn") + "", None if key.field("offset") is None else _checked(key.field("offset"))


def _stored(info: Inert) -> _Stored:
    offset, length = _checked([info.field("offset"), info.field("length")])
    return _Stored(info.field("relative_path") + "", offset, length, bool(info.field("transform_descriptors")))


def _entries(root: Inert, places: dict[tuple[str, Index | None], _Stored]) -> Iterator[tuple[str, _Entry | None]]:
    paths = root.field("planner_data")
    for key, item in root.field("state_dict_metadata").items():
        if item.name.endswith(".BytesStorageMetadata"):
            yield key + "", None
            continue
        properties = item.field("properties")
        dtype = properties.field("dtype") or properties.state[0]
        boxes = [Box(_checked(c.field("offsets")), _checked(c.field("sizes"))) for c in item.field("chunks")]
        chunks = [(box, places[key, box.start]) for box in boxes if box.volume]
        path = _path(key + "", paths.get(key) if isinstance(paths, dict) else None)
        yield key, _Entry(path, dtype.name.removeprefix("torch."), _checked(item.field("size")), chunks)


def _path(key: str, nested: Any) -> tuple[str, ...]:
    """The planner remembers how the keys were nested before it joined them."""
    if isinstance(nested, tuple) and all(isinstance(part, str | int) for part in nested):
        path = tuple(map(str, nested))
        if path and ".".join(path) == key:
            return path
    return (key,)


def _data_files(weights: Weights, stored: list[_Stored]) -> dict[str, File]:
    needed: dict[str, int] = {}
    for place in stored:
        needed[place.file] = max(needed.get(place.file, 0), place.offset + place.length)
    files = {}
    for name, size in sorted(needed.items()):
        try:
            files[name] = file = find_shard(weights, name)
            if file.size < size:
                raise truncated(file.name, file.size, size)
        except DamageError as damage:
            weights.findings.append(damage.finding())
    return files


def _tensor(key: str, entry: _Entry, files: dict[str, File]) -> Tensor:
    dtype = BY_NAME.get(entry.dtype)
    tensor = Tensor(entry.path, dtype or opaque(entry.dtype), entry.shape, ())
    if dtype is None:
        return replace(tensor, unreadable=f"{entry.dtype} is not a known dtype")
    if any(at.file not in files or at.offset + at.length > files[at.file].size for _, at in entry.chunks):
        return replace(tensor, unreadable=LOST)
    if any(at.transformed for _, at in entry.chunks):
        return replace(tensor, unreadable="it is stored through an extension, such as compression")
    chunks = (
        Chunk(box, at.file, cache(partial(_locate, files[at.file], at, key, dtype, box.size)))
        for box, at in entry.chunks
    )
    return replace(tensor, chunks=tuple(chunks))


def _locate(file: File, at: _Stored, key: str, dtype: Dtype, size: Index) -> TensorLayout:
    window = Window(file, at.offset, at.length)
    if not is_archive(window.at(0, 32)) and is_safetensors(Window(file, at.offset).at(0, 9)):
        found = [tensor for tensor in read_safetensors(file, at.offset).tensors if tensor.name == key]
    else:
        found = read_torch(window).tensors
    if len(found) != 1 or found[0].unreadable or (found[0].dtype, found[0].words) != (dtype, size):
        raise corrupt(file.name, f"does not hold the {dtype.name} {list(size)} that is listed at byte {at.offset:,}")
    return found[0].chunks[0].locate()


def _crc_holds(file: File, at: _Stored) -> bool:
    window = Window(file, at.offset, at.length)
    return not is_archive(window.at(0, 32)) or all(checksum.holds() for checksum in read_torch(window).checksums)


def _megatron_args(weights: Weights) -> dict[str, Any]:
    try:
        return read_torch(Window(find_shard(weights, "common.pt"))).megatron_args
    except DamageError as damage:
        weights.findings.append(damage.finding())
        return {}
