"""What the trainers that write a file for each rank have in common."""

from collections.abc import Iterable
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.findings import DamageError
from tapreport.analyze.weights.inventory import Weights

from .shards import find_shard
from .torch_save import TorchFile, read_torch
from .window import Window

MOST_RANKS = 1 << 16


def rank_range(weights: Weights, stated: Any) -> range:
    """The ranks of a group whose size a file states."""
    size = stated if type(stated) is int and stated > 0 else 1
    if size > MOST_RANKS:
        raise InputError(f"{weights.shown} claims {size:,} ranks; the limit is {MOST_RANKS:,}")
    return range(size)


def first_readable(weights: Weights, names: Iterable[str]) -> TorchFile:
    """One rank's file, for the settings that say which others there should be. Damage is reported later."""
    for name in names:
        try:
            if file := (weights.folder / name).file():
                return read_torch(Window(file))
        except DamageError:
            continue
    return TorchFile(None)


def read_ranks(weights: Weights, names: list[str]) -> dict[str, TorchFile]:
    """Every file, or none if one is missing or damaged. The values of the others can then still be scanned."""
    found = {}
    for name in names:
        try:
            found[name] = rank = read_torch(Window(find_shard(weights, name)))
        except DamageError as damage:
            weights.findings.append(damage.finding())
            continue
        weights.skipped += rank.others
        weights.checksums += rank.checksums
    if len(found) == len(names):
        return found
    for rank in found.values():
        for tensor in rank.tensors:
            weights.add_rank_part(tensor)
    return {}
