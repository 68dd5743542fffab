"""Puts users' own checkpoints among the others. One that fits nowhere is reported, and costs nothing else."""

from dataclasses import replace
from difflib import get_close_matches

from torch import nn

from ..tap.record import LOCAL, REPLICATED, SHARDED, Checkpoint, Uncovered
from .blocks import tap_module
from .custom import Wish
from .points import Points, Site


def with_wishes(found: Points, wishes: list[Wish], layers: list[Site], deep: bool) -> Points:
    added: set[str] = set()
    for wish in wishes:
        problems = _place(found, wish, layers, added) if deep else ["it is taken only at VLLM_TAP=deep"]
        for why in dict.fromkeys(problems):
            found.uncovered.append(Uncovered(f"your checkpoint {wish.name}", why))
            found.warnings.append(f"your checkpoint {wish.name} is NOT RECORDED: {why}")
    return found


def _place(found: Points, wish: Wish, layers: list[Site], added: set[str]) -> list[str]:
    paths = [dict(layer.module.named_modules(remove_duplicate=False)) for layer in layers]
    hosts = [(layer, path[wish.module]) for layer, path in zip(layers, paths, strict=True) if wish.module in path]
    if not hosts:
        near = get_close_matches(wish.module, {name for path in paths for name in path if name}, cutoff=0.3)
        return [
            f"no decoder layer on this rank has a module {wish.module}; the nearest are {', '.join(near) or 'none'}"
        ]
    return [problem for layer, module in hosts if (problem := _insert(found, wish, layer, module, added))]


def _insert(found: Points, wish: Wish, layer: Site, module: nn.Module, added: set[str]) -> str | None:
    names = [checkpoint.name for checkpoint in found.checkpoints]
    checkpoint, after = _declare(wish, layer), layer.replicated(wish.after).name
    if checkpoint.name in names:
        return "the tap has a checkpoint of that name already"
    if after not in names:
        parts = [c.name.partition(".")[2] for c in found.checkpoints if c.layer == layer.layer]
        return f"a layer with {wish.module} has no checkpoint {wish.after} for it to follow, only {', '.join(parts)}"
    place = names.index(after) + 1
    while place < len(names) and names[place] in added:  # those given earlier come first
        place += 1
    added.add(checkpoint.name)
    found.checkpoints.insert(place, checkpoint)
    found.extend(replace(tap_module(module, checkpoint, entering=wish.entering), checkpoints=[]))
    return None


def _declare(wish: Wish, layer: Site) -> Checkpoint:
    ranks = layer.config.parallel_config.tensor_parallel_size
    if ranks == 1 or wish.layout == REPLICATED:
        return layer.replicated(wish.name)
    if wish.layout == LOCAL:
        return layer.local(wish.name)
    return layer.replicated(wish.name, layout=SHARDED, shard=layer.tp_rank, shards=ranks)
