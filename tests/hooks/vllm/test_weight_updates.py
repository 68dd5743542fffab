"""Which of vLLM's ways to rewrite weights count as an update of the target model."""

import json

import pytest
import torch

from fixtures.script import play
from tests.hooks.vllm.scripts import IN_ORDER, ids

pytestmark = pytest.mark.vllm

DOWN = "model.layers.1.mlp.down_proj.weight"


class Transfer:
    """Stands for the network between a trainer and vLLM's `Worker`."""

    supports_draft_weight_update = True

    def __init__(self, model):
        self.model = self.target = model

    def set_weight_update_target(self, model, config):
        self.model = model

    def reset_weight_update_target(self):
        self.model = self.target

    def update_weights(self, update):
        with torch.no_grad():
            self.model.get_parameter(update["name"]).mul_(update["factor"])

    start_weight_update = finish_weight_update = shutdown = lambda self: None


def records(folder):
    lines = map(json.loads, (folder / "tap/tap-rank0.jsonl").read_text().splitlines())
    return [line["live_weights"] for line in lines if "live_weights" in line]


def updates(stage):
    yield
    llm, runner = stage.llm, stage.runner
    llm.llm_engine.model_executor.driver_worker.worker.weight_transfer_engine = Transfer(runner.model)
    runner.get_draft_model().lm_head = runner.model.lm_head  # as an EAGLE head has it

    def serve(name):
        stage.send(name, ids(len(stage.outputs), 5), 1)
        stage.step()

    def update(start, name, factor):
        llm.collective_rpc(start)
        llm.collective_rpc("update_weights", args=({"name": name, "factor": factor},))
        llm.collective_rpc("finish_weight_update")
        serve(f"{start}{len(stage.outputs)}")

    update("start_weight_update", DOWN, 2)
    update("start_draft_weight_update", DOWN, 2)
    update("start_draft_weight_update", "lm_head.weight", 2)
    llm.collective_rpc("wake_up")
    serve("awake")
    update("start_weight_update", DOWN, 1)
    runner.reload_weights([(DOWN, runner.model.get_parameter(DOWN) * 2)], is_checkpoint_format=False)
    serve("reloaded")


def test_an_update_of_the_draft_is_not_the_target_s(engines, tmp_path, report):
    from fixtures import models

    draft = models.save("mistral", tmp_path)["model"]
    engine = IN_ORDER | {"speculative_config": {"method": "draft_model", "model": draft, "num_speculative_tokens": 1}}
    play(engines, updates, "mistral", tmp_path, False, engine=engine)
    assert [(each["causes"], each["weights"]) for each in records(tmp_path)] == [
        (["load"], 0),
        (["update"], 1),
        (["wake"], 1),
        (["update"], 2),
        (["update"], 3),
    ]
    assert [(fault["kind"], fault["step"]) for fault in report(tmp_path / "tap").faults] == [("weights_unchanged", 5)]


def prefetch(stage):
    """The offloader's stream has moved on to another layer by the wake-up."""
    from vllm.model_executor.offloader import get_offloader
    from vllm.model_executor.offloader.prefetch import ParamInfo, StaticBufferPool

    yield
    weight = stage.runner.model.get_parameter(DOWN)
    info = ParamInfo("down_proj.weight", tuple(weight.shape), weight.stride(), weight.dtype)
    pool = get_offloader().buffer_pool = StaticBufferPool([info], 1, weight.device)
    weight.data = pool.get_buffer(*info.key, 0).copy_(2 * weight)
    stage.llm.collective_rpc("wake_up")
    stage.send("awake", ids(0, 5), 1)


def test_weights_that_take_turns_in_a_prefetch_buffer_are_unread(engines, tmp_path, report):
    play(engines, prefetch, "mistral", tmp_path, False)
    assert records(tmp_path)[-1]["unread"] == [DOWN]
    assert report(tmp_path / "tap").faults == []
