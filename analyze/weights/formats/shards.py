"""Reads safetensors and torch.save files, and holds them to their index."""

import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import listed
from tapreport.analyze.weights.files import LFS_POINTER, File, as_text
from tapreport.analyze.weights.findings import DamageError, corrupt, fault, note
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.tensor import Tensor, is_index
from tapreport.analyze.weights.text import parse_json, read_object
from tapreport.analyze.weights.tiles import Box

from .archives import is_archive
from .chunked import add_chunked
from .digests import blob_checksum
from .safetensors import is_safetensors, read_safetensors
from .torch_save import TorchFile, is_extra_state, read_torch
from .window import Window

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
NUMBERED = re.compile(r"(?P<stem>.*[-_])(?P<number>\d{1,6})(?P<tail>-of-(?P<total>\d{1,6})\..+)")

# torch's HuggingFaceStorageWriter, which counts ranks from 1.
RANK_SHARD = re.compile(r"shard-(?P<rank>\d{5})-(?P<file>model-\d+-of-\d+\.safetensors)")


def find_shard(weights: Weights, name: str) -> File:
    """A file that the weights need, and that must therefore be there."""
    if name.startswith("/") or ".." in PurePosixPath(name).parts or not name.isprintable():
        raise InputError(f"{weights.shown} lists {name!r}, which is not a file within its folder")
    file = (weights.folder / name).file(name)
    if file is None:
        raise DamageError("missing_shard", name, f"is missing from {weights.folder.shown}")
    weights.files.append(file)
    weights.checksums += filter(None, [blob_checksum(file)])
    if not file.size:
        raise DamageError("empty_shard", name, "is empty")
    return file


def read_index(file: File) -> dict[str, str]:
    """Each tensor's file."""
    files = read_object(file).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) and name for name in files.values()):
        raise InputError(f'{file.location.shown} must have a "weight_map" from tensor names to file names')
    return {as_text(tensor): name for tensor, name in files.items()}


def with_siblings(names: list[str]) -> list[str]:
    """Adds the files that a name such as model-00001-of-00003.safetensors implies."""
    series: dict[tuple[str, str, int], list[str]] = {}
    for match in filter(None, map(NUMBERED.fullmatch, names)):
        series.setdefault((match["stem"], match["tail"], int(match["total"])), []).append(match["number"])
    implied = set(names)
    writers = {int(match["rank"]): match for match in filter(None, map(RANK_SHARD.fullmatch, names))}
    for rank in set(range(1, min(max(writers, default=0), 10_000))) - writers.keys():
        implied.add(f"shard-{rank:05}-{writers[max(writers)]['file']}")
    for (stem, tail, total), numbers in series.items():
        present = {int(number) for number in numbers}
        # Some series count from 0, and of those some end at the total and some before it.
        absent = set(range(1, min(total, 10_000) + (0 not in present))) - present
        implied |= {f"{stem}{number:0{min(map(len, numbers))}}{tail}" for number in absent}
    return sorted(implied)


def read_shards(weights: Weights, names: list[str], index: dict[str, str] | None = None) -> None:
    held: dict[str, set[str]] = {}
    pieces: dict[str, list[Tensor]] = {}
    for name in names:
        try:
            tensors, offsets = _read_shard(weights, find_shard(weights, name))
        except DamageError as damage:
            weights.findings.append(damage.finding())
            continue
        held[name] = {tensor.name for tensor in tensors}
        for tensor in tensors:
            if tensor.name in offsets:
                pieces.setdefault(tensor.name, []).append(_placed(tensor, offsets[tensor.name]))
            else:
                _add(weights, tensor, name)
    for parts in pieces.values():
        add_chunked(weights, _joined(parts), parts[0].chunks[0].file)
    if index is not None:
        _hold_to_index(weights, index, held)


def _read_shard(weights: Weights, file: File) -> tuple[list[Tensor], dict[str, Any]]:
    head = file.head(64)
    if head.startswith(LFS_POINTER):
        raise corrupt(file.name, "is a Git LFS pointer, not the weights: run `git lfs pull`")
    if file.name.endswith(".safetensors") or (is_safetensors(head) and not is_archive(head)):
        header = read_safetensors(file)
        weights.format = "safetensors"
        weights.findings += [header.damage.finding()] if header.damage else []
        tensors = [tensor for tensor in header.tensors if not is_extra_state(tensor.name)]
        weights.skipped += len(header.tensors) - len(tensors)
        return tensors, _saved_offsets(file, header.metadata)
    saved = read_torch(Window(file))
    weights.format = "torch.save"
    weights.skipped += saved.others
    weights.checksums += saved.checksums
    weights.megatron_args = saved.megatron_args
    return _without_placeholders(weights, file, saved), {}


def _without_placeholders(weights: Weights, file: File, saved: TorchFile) -> list[Tensor]:
    """One rank's file may hold less than it seems to."""
    if saved.entry("ds_version") and any(t.path[0] == "module" and t.words == (0,) for t in saved.tensors):
        message = f"{file.name} is from DeepSpeed ZeRO-3, and has empty placeholders for weights: give its folder."
        weights.findings.append(note("not_read", "the weights were not read", message, missing_evidence=True))
        return [tensor for tensor in saved.tensors if tensor.elements]
    if any(t.name in saved.placements and saved.placements[t.name].shape != t.words for t in saved.tensors):
        message = f"{file.name} holds one rank's part of each distributed tensor."
        weights.findings.append(note("one_rank", "only one rank was read", message, file=file.name))
    return saved.tensors


def _saved_offsets(file: File, metadata: Any) -> dict[str, Any]:
    """torch's HuggingFaceStorageWriter gives each rank's chunks a file, and notes where they belong."""
    if not isinstance(metadata, dict) or "DCP_SHARDING_INFO" not in metadata:
        return {}
    try:
        return {key: at["saved_offsets"] for key, at in parse_json(metadata["DCP_SHARDING_INFO"], file.name).items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise corrupt(file.name, "has a DCP_SHARDING_INFO that cannot be read") from None


def _placed(tensor: Tensor, offsets: Any) -> Tensor:
    if not is_index(offsets) or len(offsets) != len(tensor.words):
        return replace(tensor, unreadable="its place in the whole tensor is not given")
    return replace(tensor, chunks=(replace(tensor.chunks[0], box=Box(tuple(offsets), tensor.words)),))


def _joined(parts: list[Tensor]) -> Tensor:
    chunks = tuple(part.chunks[0] for part in parts)
    ends = [tuple(map(int.__add__, chunk.box.start, chunk.box.size)) for chunk in chunks]
    why = next((part.unreadable for part in parts if part.unreadable), None)
    why = why or ("its chunks differ in dtype" if len({part.dtype for part in parts}) > 1 else None)
    return replace(parts[0], words=tuple(map(max, zip(*ends, strict=False))), chunks=chunks, unreadable=why)


def _add(weights: Weights, tensor: Tensor, file: str) -> None:
    name = tensor.name
    if name in weights.tensors and (first := weights.tensors[name].file_at()) not in (None, file):
        message = f"{name} is in both {first} and {file}."
        weights.findings.append(fault("duplicate_tensor", f"{name} is stored twice", message, tensor=name, file=file))
    weights.add(tensor)


def _hold_to_index(weights: Weights, index: dict[str, str], held: dict[str, set[str]]) -> None:
    for name, file in index.items():
        if file in held and name not in held[file] and not is_extra_state(name):
            elsewhere = f" It is in {weights.tensors[name].file_at()}." if name in weights.tensors else ""
            message = f"The index puts {name} in {file}, which lacks it.{elsewhere}"
            weights.findings.append(fault("missing_tensor", f"{name} is missing", message, tensor=name, file=file))
    for file, names in held.items():
        for name in sorted(names - index.keys()):
            message = f"{file} holds {name}, which the index does not list."
            weights.findings.append(fault("extra_tensor", f"{name} is not indexed", message, tensor=name, file=file))
    for number, finding in enumerate(weights.findings):
        if finding.kind.endswith("_shard") and finding.file not in held:
            lost = [name for name, file in index.items() if file == finding.file]
            message = finding.message + (f" The index puts {listed(lost, 3)} there." if lost else "")
            weights.findings[number] = replace(finding, message=message, evidence={"tensors": lost})
