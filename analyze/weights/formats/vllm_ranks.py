"""vLLM's `sharded_state` format: each tensor parallel rank's own tensors, under the same names."""

import re
from dataclasses import replace

from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import is_embedding, is_head

from .ranks import rank_range
from .shards import read_shards

PART_FILE = re.compile(r"model-rank-(?P<rank>\d{1,9})-part-(?P<part>\d{1,4})\.safetensors")


def read_vllm_ranks(weights: Weights, names: list[str]) -> None:
    weights.needs_config = weights.is_sliced = True
    parts = {int(match["rank"]): 1 for match in filter(None, map(PART_FILE.fullmatch, names))}
    for match in filter(None, map(PART_FILE.fullmatch, names)):
        parts[int(match["rank"])] = max(parts[int(match["rank"])], int(match["part"]) + 1)
    ranks = [_read_rank(weights, rank, parts.get(rank, 1)) for rank in rank_range(weights, max(parts) + 1)]
    ranks += [_read_rank(weights, rank, 1) for rank in rank_range(weights, _tp_size(weights, ranks))[len(ranks) :]]
    weights.format = "vLLM's sharded state"
    every = dict.fromkeys(name for rank in ranks for name in rank.tensors)
    for number, rank in enumerate(ranks):
        if not rank.damaged and (lost := [name for name in every if name not in rank.tensors]):
            file = f"model-rank-{number}-part-{parts[number]}.safetensors"
            message = (
                f"Rank {number} lacks {lost[0]}, and {len(lost) - 1:,} more that other ranks have. Is {file} lost?"
            )
            weights.findings.append(fault("missing_tensor", f"rank {number} is incomplete", message, tensor=lost[0]))


def _read_rank(weights: Weights, number: int, parts: int) -> Weights:
    rank = Weights(weights.shown, weights.folder)
    read_shards(rank, [f"model-rank-{number}-part-{part}.safetensors" for part in range(parts)])
    weights.files += rank.files
    weights.findings += rank.findings
    for tensor in rank.tensors.values():
        weights.add(replace(tensor, path=(f"rank{number}", *tensor.path)))
    return rank


def _tp_size(weights: Weights, ranks: list[Weights]) -> int:
    """The names do not say how many ranks there were, but the ranks share the vocabulary, padded to 64."""
    vocabulary = weights.config.size("vocab_size")
    rows = [
        t.words[0]
        for rank in ranks
        for name, t in rank.tensors.items()
        if (is_embedding(name) or is_head(name)) and t.words
    ]
    if not (vocabulary and rows and rows[0]) or rows[0] * len(ranks) >= vocabulary:
        return len(ranks)
    return -(-vocabulary // rows[0])
