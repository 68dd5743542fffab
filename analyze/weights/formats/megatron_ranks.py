"""Megatron's `torch` format: a folder for each tensor, pipeline and expert parallel rank."""

import itertools
import re
from dataclasses import replace
from typing import NamedTuple

from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.views import joined, split

from .ranks import first_readable, rank_range, read_ranks

RANK_FOLDER = re.compile(r"mp_rank_(\d{2,5})(?:_(\d{3,5}))?(?:_(\d{3,5}))?")
_FILES = ("model_optim_rng.pt", "model_rng.pt")
_STAGE = re.compile(r"model(\d{0,4})")  # numbered in a virtual pipeline
_LAYER = re.compile(r"(?<=coder\.layers\.)\d{1,9}")
_EXPERT = re.compile(r"(?<=\.local_experts\.)\d{1,9}|(?<=\.experts\.linear_fc\d\.weight)\d{1,9}$")
_EXPERT_BIAS = re.compile(r"(?<=\.experts\.linear_fc\d\.bias)\d{1,9}$")
# How tensor parallelism cuts a tensor.
_BY_ROW = re.compile(
    r"(word_embeddings|output_layer|linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj)|eh_proj)\.(weight|bias)\d*$"
    r"|self_attention\.(A_log|dt_bias|(in_proj|conv1d)\.(weight|bias))$"
)
_BY_COLUMN = re.compile(r"(linear_proj|linear_fc2|self_attention\.out_proj)\.weight\d*$")
_WHOLE = re.compile(
    r"(layernorm|\.out_norm|\.[eh]norm|_norm)[._](weight|bias)$|\.router\.|position_embeddings|\.gate_weight$"
    r"|(linear_proj|linear_fc2)\.bias\d*$"
)
_LOW_RANK = re.compile(r"linear_(q|kv)_down_proj\.weight$")


class _Rank(NamedTuple):
    tp: int
    pp: int
    ep: int


def read_megatron_ranks(weights: Weights, names: list[str]) -> None:
    weights.format = "Megatron's torch format"
    folders = list(filter(RANK_FOLDER.fullmatch, names))
    file = next((name for name in _FILES if any((weights.folder / at / name).file() for at in folders)), _FILES[0])
    weights.megatron_args = first_readable(weights, (f"{folder}/{file}" for folder in folders)).megatron_args
    expected = _expected(weights, folders)
    optimizers = [f"{folder}/distrib_optim.pt" for folder in folders]
    weights.companions = [name for name in optimizers if (weights.folder / name).file()]
    files = read_ranks(weights, [f"{folder}/{file}" for folder in expected.values()])
    stages: dict[tuple[int, int], dict[_Rank, dict[str, Tensor]]] = {}
    for rank, held in zip(expected, files.values(), strict=False):
        for tensor in held.tensors:
            if len(tensor.path) > 1 and (stage := _STAGE.fullmatch(tensor.path[0])):
                ranks = stages.setdefault((int(stage[1] or 0), rank.pp), {})
                ranks.setdefault(rank, {})[".".join(tensor.path[1:])] = tensor
            else:
                weights.add_rank_part(tensor)
    layers = 0
    for _, ranks in sorted(stages.items()):
        layers += _add_stage(weights, ranks, layers)


def _expected(weights: Weights, folders: list[str]) -> dict[_Rank, str]:
    """The folders that the args call for, or without args, that the others imply."""
    args = weights.megatron_args
    found = [[int(part) for part in folder.split("_")[2:]] for folder in folders]
    if args.get("pipeline_model_parallel_size") == 1:  # the second number is then the expert rank
        found = [[numbers[0], 0, *numbers[1:2]] for numbers in found]
    present = [_Rank(*(*numbers, 0, 0)[:3]) for numbers in found]
    tp, pp, ep = (
        rank_range(weights, args.get(f"{kind}_model_parallel_size") or 1 + max(rank[axis] for rank in present))
        for axis, kind in enumerate(("tensor", "pipeline", "expert"))
    )
    rank_range(weights, len(tp) * len(pp) * len(ep))
    pairs = set(itertools.product(tp, ep))
    if len(ep) > 1 and (etp := len(rank_range(weights, args.get("expert_tensor_parallel_size") or len(tp)))) != len(tp):
        # Both grids are laid over the same processes, and only the first copy of each part is saved.
        pairs = {(n % len(tp), n // etp % len(ep)) for n in rank_range(weights, max(len(tp), etp * len(ep)))}
    return {
        _Rank(t, p, e): f"mp_rank_{t:02}" + f"_{p:03}" * (len(pp) > 1) + f"_{e:03}" * (len(ep) > 1)
        for p in pp
        for t, e in sorted(pairs)
    }


def _add_stage(weights: Weights, ranks: dict[_Rank, dict[str, Tensor]], first_layer: int) -> int:
    """A stage numbers its layers from 0, and a rank its experts. Returns the number of layers."""
    names = list(dict.fromkeys(name for held in ranks.values() for name in held))
    experts = 1 + max((int(match[0]) for match in map(_EXPERT.search, names) if match), default=0)
    parts: dict[str, dict[int, tuple[str, dict[str, Tensor]]]] = {}
    for rank, held in ranks.items():
        for name, tensor in held.items():
            whole = _renumbered(name, _LAYER, first_layer)
            whole = _renumbered(_renumbered(whole, _EXPERT, rank.ep * experts), _EXPERT_BIAS, rank.ep * experts)
            if ".experts." in name and rank.ep and not (_EXPERT.search(name) or _EXPERT_BIAS.search(name)):
                whole += f" (expert rank {rank.ep})"
            if rank.tp in parts.setdefault(whole, {}):
                weights.add_rank_part(tensor)
            else:
                parts[whole][rank.tp] = name, held
    for whole, by_rank in parts.items():
        _add_joined(weights, whole, [by_rank[tp] for tp in sorted(by_rank)], len({rank.tp for rank in ranks}))
    return 1 + max((int(match[0]) for match in map(_LAYER.search, names) if match), default=-1)


def _renumbered(name: str, number: re.Pattern[str], by: int) -> str:
    return number.sub(lambda match: str(int(match[0]) + by), name, count=1)


def _add_joined(weights: Weights, whole: str, found: list[tuple[str, dict[str, Tensor]]], tp: int) -> None:
    name, held = found[0]
    parts = [replace(its[name], path=("model", whole)) for _, its in found]
    first, axis = parts[0], _axis(weights, name, parts[0])
    if ".experts." not in name and len(parts) < tp:
        message = f"{whole} is in {len(parts)} of {tp} tensor parallel ranks."
        weights.findings.append(fault("incomplete_tensor", f"{whole} is incomplete", message, tensor=whole))
    if len(parts) == 1 or _WHOLE.search(name) or (axis is None and _LOW_RANK.search(name)):
        weights.add(first)
        for part in parts[1:]:
            weights.add_rank_part(part)
    elif axis is None or any(part.words != first.words or len(part.words) <= axis for part in parts):
        for number, part in enumerate(parts):
            weights.add(replace(part, path=("model", f"{whole} (tensor rank {number})")))
    elif axis:
        weights.add(joined(parts, axis))
    else:
        sections = [split(part, _sections(name, first.words[0], held)) for part in parts]
        weights.add(joined([piece for section in zip(*sections, strict=True) for piece in section]))


def _axis(weights: Weights, name: str, part: Tensor) -> int | None:
    if low_rank := _LOW_RANK.search(name):  # cut or whole, as the layer's spec chose
        rank = weights.megatron_args.get(f"{low_rank[1]}_lora_rank")
        rope = weights.megatron_args.get("qk_pos_emb_head_dim") if low_rank[1] == "kv" else 0
        return 0 if isinstance(rank, int) and isinstance(rope, int) and part.words[:1] != (rank + rope,) else None
    if _BY_ROW.search(name):
        return 0
    return 1 if _BY_COLUMN.search(name) else None


def _sections(name: str, rows: int, held: dict[str, Tensor]) -> list[int]:
    """A fused tensor has a slice of each of its parts on every rank."""

    def last_axis(sibling: str) -> int:
        return held[sibling].words[-1] if sibling in held and held[sibling].words else 0

    if ".linear_fc1." in name:
        down = re.sub(r"linear_fc1\.(weight|bias)", "linear_fc2.weight", name)
        return [rows // 2] * 2 if rows == 2 * last_axis(down) else [rows]
    if mixer := re.match(r"(.*)\.(in_proj|conv1d)\.", name):  # Gated DeltaNet: q, k and v, then z, beta and alpha
        values, heads = last_axis(f"{mixer[1]}.out_proj.weight"), last_axis(f"{mixer[1]}.A_log")
        rest = [values, values, heads, heads] if mixer[2] == "in_proj" else [values]
        keys, odd = divmod(rows - sum(rest), 2)
        return [keys, keys, *rest] if keys > 0 and not odd else [rows]
    return [rows]
