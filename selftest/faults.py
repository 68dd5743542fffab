"""The faults that the self-test plants. They strike in one run, each in a request of its own, and in a graph's step."""

import torch

from .decoder import BLOCK_SIZE, RECURRENT_LAYER, VOCAB_SIZE
from .engine import FaultSite, PlantedFault, StepOutputs
from .scheduler import SPARE_BLOCK

_STATE = f"L{RECURRENT_LAYER}.state"


def _flip_cache_bit(site: FaultSite) -> None:
    site.decoder.kv[2][site.victim.kv_blocks[1], 3, -1, -1:].view(torch.int16).bitwise_xor_(1)


def _flip_state_bit(site: FaultSite) -> None:
    site.decoder.states[site.victim.state_block, -1, -1:].view(torch.int32).bitwise_xor_(1)


def _sample_the_worst(outputs: StepOutputs, row: int) -> None:
    outputs.sampled[row].copy_(outputs.logits[row].argmin(0, keepdim=True))
    outputs.logprobs[row].copy_(outputs.logits[row].float().log_softmax(0).amin(0, keepdim=True))


FAULTS = (
    PlantedFault("a flipped bit in the KV cache", "greedy-a", 23, "kv_changed", "L2.kv", "L2.kv", _flip_cache_bit),
    PlantedFault("a flipped bit in a state", "greedy-b", 24, "state_changed", _STATE, _STATE, _flip_state_bit),
    PlantedFault(
        "a wrong slot",
        "greedy-c",
        25,
        "bad_slot",
        before_forward=lambda site: site.inputs.slots[site.row].fill_(SPARE_BLOCK * BLOCK_SIZE),
    ),
    PlantedFault(
        "a stale block table",
        "greedy-d",
        26,
        "stale_block_table",
        before_forward=lambda site: site.inputs.kv_table[site.row, 0].fill_(SPARE_BLOCK),
    ),
    PlantedFault(
        "a wrong position",
        "sampled-a",
        23,
        "position_break",
        before_forward=lambda site: site.inputs.positions[site.row].add_(1),
    ),
    PlantedFault(
        "a wrong token fed",
        "sampled-b",
        25,
        "wrong_token_fed",
        before_forward=lambda site: site.inputs.input_ids[site.row].add_(1).remainder_(VOCAB_SIZE),
    ),
    PlantedFault(
        "NaN from an MLP",
        "sampled-c",
        27,
        "nonfinite",
        "L3.kv",
        "L2.mlp.out",
        lambda site: site.inputs.mlp_gains[site.row, 2].fill_(torch.nan),
    ),
    PlantedFault(
        "one twin's MLP scaled",
        "twin-b",
        22,
        "pair_split",
        "L2.kv",
        "L1.mlp.out",
        lambda site: site.inputs.mlp_gains[site.row, 1].fill_(8),
    ),
    PlantedFault("a greedy token that is not the best", "greedy-e", 28, "sampler", after_sampling=_sample_the_worst),
    PlantedFault("a token from outside the top k", "sampled-d", 26, "sampler", after_sampling=_sample_the_worst),
    PlantedFault(
        "a wrong logprob",
        "sampled-e",
        28,
        "logprob_mismatch",
        after_sampling=lambda outputs, row: outputs.logprobs[row].sub_(0.5),
    ),
)
