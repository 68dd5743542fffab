"""Puts users' own checkpoints among the others. One that fits nowhere is reported, and costs nothing else."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from torch import nn

from tapreport.tap.format.records import LOCAL, REPLICATED, SHARDED, Checkpoint, Uncovered

from .custom import CustomCheckpoint
from .decoder_layer import tap_module
from .points import HookPlan, LayerContext


def with_custom_checkpoints(
    found: HookPlan, custom_checkpoints: list[CustomCheckpoint], layers: Sequence[LayerContext], deep: bool
) -> HookPlan:
    added: set[str] = set()
    for custom in custom_checkpoints:
        problems = _place(found, custom, layers, added) if deep else ["it is taken only at VLLM_TAP=deep"]
        for why in dict.fromkeys(problems):
            found.uncovered.append(Uncovered(f"your checkpoint {custom.name}", why))
            found.warnings.append(f"your checkpoint {custom.name} is NOT RECORDED: {why}")
    return found


def _place(found: HookPlan, custom: CustomCheckpoint, layers: Sequence[LayerContext], added: set[str]) -> list[str]:
    paths = [dict(layer.module.named_modules(remove_duplicate=False)) for layer in layers]
    hosts = [(layer, path[custom.module]) for layer, path in zip(layers, paths, strict=True) if custom.module in path]
    if not hosts:
        near = get_close_matches(custom.module, {name for path in paths for name in path if name}, cutoff=0.3)
        return [
            f"no decoder layer on this rank has a module {custom.module}; the nearest are {', '.join(near) or 'none'}"
        ]
    return [problem for layer, module in hosts if (problem := _insert(found, custom, layer, module, added))]


def _insert(
    found: HookPlan, custom: CustomCheckpoint, layer: LayerContext, module: nn.Module, added: set[str]
) -> str | None:
    names = [checkpoint.name for checkpoint in found.checkpoints]
    checkpoint, after = _declare(custom, layer), layer.replicated(custom.after).name
    if checkpoint.name in names:
        return "the tap has a checkpoint of that name already"
    if after not in names:
        parts = [c.name.partition(".")[2] for c in found.checkpoints if c.layer == layer.layer]
        return (
            f"a layer with {custom.module} has no checkpoint {custom.after} for it to follow, only {', '.join(parts)}"
        )
    place = names.index(after) + 1
    while place < len(names) and names[place] in added:  # those given earlier come first
        place += 1
    added.add(checkpoint.name)
    found.checkpoints.insert(place, checkpoint)
    found.extend(replace(tap_module(module, checkpoint, entering=custom.entering), checkpoints=[]))
    return None


def _declare(custom: CustomCheckpoint, layer: LayerContext) -> Checkpoint:
    ranks = layer.tp_size
    if ranks == 1 or custom.layout == REPLICATED:
        return layer.replicated(custom.name)
    if custom.layout == LOCAL:
        return layer.local(custom.name)
    return layer.replicated(custom.name, layout=SHARDED, shard=layer.tp_rank, shards=ranks)
