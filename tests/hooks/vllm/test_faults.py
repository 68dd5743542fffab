"""Faults planted inside real vLLM, at seeded random steps and layers, are found where they were planted."""

import random

import pytest
import torch

from fixtures.engines import Request
from fixtures.faults import Fault

pytestmark = pytest.mark.vllm

PROMPT = [5, 9, 200, 17, 33]
TWINS = [Request("twin-a", PROMPT), Request("twin-b", PROMPT)]


def around(level, layer):
    """The checkpoints before and after the MLP of one of 4 layers, and the layer of the second."""
    before = {"light": f"L{layer}.kv", "ops": f"L{layer}.attn.heads", "deep": f"L{layer}.mlp.in"}[level]
    if level == "deep":
        return before, f"L{layer}.mlp.out", layer
    if layer == 3:
        return before, "final", None
    return before, f"L{layer + 1}.{'kv' if level == 'light' else 'attn.q'}", layer + 1


@pytest.mark.parametrize(
    ("model", "level", "tp"),
    [
        *(("llama", level, tp) for level, tp in [("light", 1), ("ops", 2), ("deep", 1)]),  # the Transformers backend
        *(("mistral", level, tp) for level, tp in [("light", 2), ("ops", 1), ("deep", 2)]),
    ],
)
def test_each_fault_is_found(record, tap, report, model, level, tp):
    rng = random.Random(f"{model}{level}{tp}")
    steps = rng.sample(range(1, 12), 4)
    split = Fault("scale", "twin-b", steps[0], layer=rng.randrange(4), factor=1.5)
    nan = Fault("scale", "nan", steps[1], layer=rng.randrange(4), factor=torch.nan)
    pick = Fault("runner_up", "pick", steps[2])
    lopsided = Fault("scale", "lopsided", steps[3], rank=1, layer=rng.randrange(4))
    alone = [Request(name, [i, 2, 3], {"logprobs": None}) for i, name in enumerate(["nan", "pick", "lopsided", "fine"])]
    record(model, TWINS + alone, level, engine={"tensor_parallel_size": tp}, faults=[split, nan, pick, lopsided])

    where = ("kind", "step", "last_good", "checkpoint", "layer")
    assert report(tap, "--req", "twin-b").first(*where) == ("pair_split", split.step, *around(level, split.layer))
    assert report(tap, "--req", "nan").first(*where) == ("nonfinite", nan.step, *around(level, nan.layer))
    assert report(tap, "--req", "pick").first(*where) == ("sampler", pick.step, "logits", None, None)
    assert report(tap, "--req", "fine").code == 0
    if tp == 2:
        found = report(tap, "--req", "lopsided")
        assert found.first("kind", "step", "ranks") == ("rank_checkpoint", lopsided.step, [0, 1])
        assert found.first(*where[2:]) == (around(level, lopsided.layer) if level == "deep" else (None, "final", None))

    whole = report(tap)
    assert (whole.code, *whole.first("step")) == (1, min(steps[: 2 + tp]))
    blamed = {fault["req"].rpartition("-")[0] for fault in whole.faults}
    assert blamed == {"twin-b", "nan", "pick", "lopsided"} - ({"lopsided"} if tp == 1 else set())
    dump = torch.load(tap / f"vec-rank0-step{split.step}.pt", weights_only=True)
    assert {row["req"].rpartition("-")[0] for row in dump["rows"]} == {"twin-a", "twin-b"}


def test_twins_in_different_batches_in_bfloat16(record, tap, report):
    requests = [TWINS[0], Request("twin-b", PROMPT, after=3)]
    fault = Fault("scale", "twin-b", 8, layer=1, module="self_attn")
    record("mistral", requests, "deep", engine={"dtype": "bfloat16"}, faults=[fault])
    assert report(tap).first("kind", "step", "checkpoint") == ("pair_split", 8, "L1.attn.out")
    assert report(tap).findings[0]["req"].startswith("twin-b")


def test_a_counter_and_a_token_on_one_rank(record, tap, report):
    faults = [Fault("counter", "skips", 4), Fault("token", "stale", 6, rank=1)]
    record(
        "llama", [Request("skips", PROMPT), Request("stale", [1, 2])], engine={"tensor_parallel_size": 2}, faults=faults
    )
    assert report(tap).first("kind", "step", "evidence") == (
        "host_dev_mismatch",
        4,
        {"host": 7, "device": 8, "seq_len": 9},
    )
    assert report(tap, "--req", "stale").first("kind", "step", "pos") == ("rank_fed", 6, 6)


def test_a_majority_of_four_ranks_names_the_odd_one(record, tap, report):
    fault = Fault("scale", "twin-b", 3, rank=2, layer=1)
    record("mistral", TWINS, "deep", engine={"tensor_parallel_size": 4}, faults=[fault])
    assert report(tap).first("kind", "step", "rank", "checkpoint") == ("rank_checkpoint", 3, 2, "L1.mlp.out")
