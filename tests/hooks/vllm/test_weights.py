"""Live weights on real vLLM. A trainer's calls are made between steps."""

import json

import pytest

from fixtures.engines import Request
from tapreport.analyze.diff.weights import diff_weights
from tapreport.analyze.reader.runs import open_tap

pytestmark = pytest.mark.vllm

NORM = "model.layers.2.input_layernorm.weight"
DOWN = "model.layers.1.mlp.down_proj.weight"
PARAMETERS = 4 * 6 + 3
TP2 = {"tensor_parallel_size": 2}
TRAINER = """
import torch
from safetensors.torch import load_file

def send(factor=1, keep=lambda name: True, ranks=(0, 1)):
    def load(worker):
        weights = load_file(f"{worker.model_config.model}/model.safetensors").items()
        for name, weight in weights if worker.rank in ranks else ():
            worker.model_runner.model.load_weights([(name, weight * factor + 1e-4)] if keep(name) else [])
    llm.collective_rpc(load)

def edit(name, change, ranks=(0, 1)):
    def run(worker):
        model = worker.model_runner.model
        if worker.rank in ranks:
            change(dict([*model.named_parameters(), *model.named_buffers()])[name].data)
    llm.collective_rpc(run)

def wake():
    llm.collective_rpc("wake_up")
"""


@pytest.fixture
def train(record, tap, report):
    """Makes each call, then serves one step. Returns what the report says of weights, by the number of the call."""

    def run(*calls, model="mistral", level="light", **engine):
        requests = [Request(f"r{i}", [i, 2, 3], {"max_tokens": 1}, after=i) for i in range(len(calls) + 1)]
        between = dict(enumerate(calls, 1))
        record(model, requests, level, engine={"async_scheduling": False} | engine, setup=TRAINER, between=between)
        return [(f["step"] - 1, f["kind"], f["severity"], f["tensor"]) for f in report(tap).findings if not f["req"]]

    return run


@pytest.mark.parametrize("model", ["llama", "moe", "mamba"])
def test_healthy_ranks_through_an_update_and_a_wake_up(train, tap, report, model):
    assert train("send(1.5)", "wake()", model=model, **TP2) == []
    lines = [json.loads(line) for line in (tap / "tap-rank1.jsonl").read_text().splitlines()]
    records = [(line["step"], line["live_weights"]) for line in lines if "live_weights" in line]
    assert [(step, each["causes"]) for step, each in records] == [(0, ["load"]), (1, ["update"]), (2, ["wake"])]
    tensors = records[0][1]["tensors"]
    assert sum(tensor.get("replicated", False) for tensor in tensors) >= 5
    assert (report(tap).code, report(tap).rows["weights"]) == (0, 2 * 3 * len(tensors))


def test_updates_that_change_nothing_or_too_little(train, tap, report):
    calls = [
        "llm.collective_rpc('reload_weights')",
        "send(2)",
        "send(3, keep=lambda name: False)",
        "send(2)",
        f"send(3, keep=lambda name: name != {DOWN!r})",
        f"llm.collective_rpc('sleep', args=(2,)); wake(); send(3); send(2, keep=lambda name: name == {DOWN!r})",
    ]
    assert sorted(train(*calls)) == [
        (1, "weights_unchanged", "note", None),
        (3, "weights_unchanged", "fault", None),
        (4, "weights_unchanged", "fault", None),
        (5, "weights_unchanged", "note", DOWN),
        (6, "weights_unchanged", "note", None),
    ]
    assert "given no tensor" in report(tap).findings[0]["message"]


def test_a_wake_up_that_loses_weights_and_buffers(train):
    rotary = "model.layers.0.self_attn.rotary_emb.cos_sin_cache"
    calls = f"edit({DOWN!r}, lambda w: w[5, 7].add_(1e-6)); wake()", f"edit({rotary!r}, torch.zero_); send(2)"
    assert train(*calls) == [(1, "weights_lost", "fault", DOWN), (2, "weights_lost", "fault", rotary)]


def test_ranks_that_differ_and_a_nan_in_one_shard(train, tap, report):
    calls = "send(2, ranks=[0])", f"send(3); edit({DOWN!r}, lambda w: w[5, 7].fill_(torch.nan), ranks=[1])"
    assert [found[:3] for found in train(*calls, **TP2)] == [
        (1, "weights_differ", "fault"),
        (2, "weights_nonfinite", "fault"),
    ]
    assert report(tap).first("kind", "step", "ranks") == ("weights_differ", 2, [0, 1])
    nan = [(f["kind"], f["rank"], f["layer"]) for f in report(tap).faults if f["step"] == 3]
    assert nan[:2] == [("weights_nonfinite", 1, 1), ("nonfinite", 0, 2)]


def test_a_parameter_that_vllm_has_retired_may_hold_nan(train):
    add = """
from vllm.model_executor.utils import retire_parameter
layer = llm.llm_engine.model_executor.driver_worker.model_runner.model.model.layers[1].mlp.down_proj
for name in ("input_scale", "weight_scale"):
    setattr(layer, name, torch.nn.Parameter(torch.tensor([torch.nan]), requires_grad=False))
retire_parameter(layer, "input_scale")
wake()
"""
    assert train(add) == [(1, "weights_nonfinite", "fault", DOWN + "_scale")]


def test_the_weights_that_differ_between_runs(engines, tmp_path):
    def run(name, call="", **engine):
        env = {"VLLM_TAP": "1", "VLLM_TAP_DIR": str(tmp_path / name)}
        requests = [Request("r", [1, 2], {"max_tokens": 1})]
        engines.run("mistral", requests, engine=engine, env=env, setup=TRAINER, between={0: call})
        return open_tap(tmp_path / name).choose(None)

    good = run("good")
    swapped = diff_weights(good, run("swapped", f"edit({DOWN!r}, lambda w: w.copy_(w.flip(0))); wake()"))
    assert (swapped.differ, len(swapped.identical)) == ([DOWN], PARAMETERS - 1)
    scaled = run("scaled", f"send(1.02, keep=lambda name: name in {(DOWN, NORM)})", dtype="bfloat16", **TP2)
    across = diff_weights(good, scaled)
    assert (across.differ, len(across.same_norm), across.not_compared) == ([DOWN, NORM], PARAMETERS - 2, [])
