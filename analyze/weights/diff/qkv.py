"""Megatron's fused attention input. For each query group it holds that group's queries, then one key and one value."""

from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.views import joined, narrowed

from .sides import WeightsSide

MOST_GROUPS = 1 << 12


class UnmappedError(Exception):
    """Why a tensor has no counterpart that we can name."""


def split_qkv(
    fused: Tensor, output: Tensor | None, their_q: Tensor | None, ours: WeightsSide, theirs: WeightsSide
) -> list[Tensor]:
    """q, k and v. `output` is the layer's output projection, whose width is that of the queries."""
    groups = _groups(ours, theirs)
    their_rows = their_q.words[0] if their_q and their_q.words else 0
    queries = output.shape[-1] if output and output.words else their_rows
    # An output gate follows each group's queries here, and each head's in Hugging Face.
    gated = ours.weights.megatron_args.get("attention_output_gate") is True or their_rows == 2 * queries
    head, odd = divmod(fused.words[0] - queries * (1 + gated), 2 * groups)
    if odd or head <= 0 or not queries or queries % (groups * head) or queries // head > MOST_GROUPS:
        raise UnmappedError(f"its {fused.words[0]} rows do not split into {groups} query groups")
    width, per_group = fused.words[0] // groups, queries // groups

    def rows(offsets: list[int], length: int) -> Tensor:
        starts = [group * width + offset for group in range(groups) for offset in offsets]
        return joined([narrowed(fused, start, start + length) for start in starts])

    by_head = [start + gate for start in range(0, per_group, head) for gate in (0, per_group)]
    q = rows(by_head, head) if gated else rows([0], per_group)
    return [q, rows([width - 2 * head], head), rows([width - head], head)]


def _groups(ours: WeightsSide, theirs: WeightsSide) -> int:
    args = ours.weights.megatron_args
    stated = [
        args.get("num_attention_heads" if args.get("group_query_attention") is False else "num_query_groups"),
        *(
            side.weights.config.size(key)
            for side in (theirs, ours)
            for key in ("num_key_value_heads", "num_attention_heads")
        ),
    ]
    for groups in stated:
        if type(groups) is int and 0 < groups <= MOST_GROUPS:
            return groups
    raise UnmappedError("neither common.pt nor a config.json gives the number of query groups")
