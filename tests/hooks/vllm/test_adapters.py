"""LoRA adapters on real vLLM: the same tokens under another adapter are another computation."""

import pytest

from fixtures.script import play
from tests.hooks.vllm.scripts import IN_ORDER, LORA, faults_of, name_of

pytestmark = pytest.mark.vllm

PROMPT = range(40)


@pytest.fixture
def served(engines, tmp_path, report):
    def run(script, **options):
        outputs = play(engines, script, "mistral", tmp_path, True, engine=LORA | IN_ORDER, **options)
        return {name: own["tokens"] for name, own in outputs.items()}, report(tmp_path / "tap")

    return run


def two_adapters(stage):
    yield
    second = stage.adapter("two", 2, 2)
    for name, lora in (("base", None), ("one", stage.adapter("one", 1, 1)), ("two", second)):
        stage.send(name, PROMPT, 3, lora)
    stage.step()
    stage.send("again", PROMPT, 3, second)


def test_only_requests_with_one_adapter_are_twins(served):
    tokens, result = served(two_adapters, env={"VLLM_TAP": "deep"})
    assert tokens["base"] != tokens["one"] != tokens["two"] == tokens["again"]
    assert (result.code, result.faults, result.rows["prefix"], result.rows["pairs"]) == (0, [], 32, 8 + 2)
    assert (result.rows["adapters"], "old_weights_prefix" in result.kinds) == (3 * 42 + 10, False)


def key_without_the_adapter(stage):
    from vllm.v1.core import kv_cache_utils

    kv_cache_utils._gen_lora_extra_hash_keys = lambda request: []
    yield
    for number, name in enumerate(("writer", "victim"), 1):
        stage.send(name, PROMPT, 3, stage.adapter(name, number, number))
        stage.step()


def test_a_prefix_hit_on_another_adapters_blocks(served):
    first = served(key_without_the_adapter)[1].findings[0]
    assert (first["kind"], name_of(first["req"]), name_of(first["other_req"])) == ("wrong_prefix", "victim", "writer")


def reloaded_in_place(stage):
    """One name, number and path throughout. The cache's keys do not change with the weights."""
    yield
    for name, seed, salt in (("writer", 1, ""), ("same_weights", 1, ""), ("salted", 2, "new"), ("victim", 2, "")):
        stage.llm.llm_engine.add_lora(stage.adapter("policy", 1, seed, load_inplace=True))
        stage.send(name, PROMPT, 3, stage.adapter("policy", 1, seed), salt)
        stage.step()


def test_an_adapter_that_is_reloaded_in_place_is_another(served, report, tmp_path):
    tokens, result = served(reloaded_in_place)
    assert tokens["writer"] == tokens["same_weights"] != tokens["salted"]
    assert (name_of(result.findings[0]["req"]), *result.first("kind")) == ("victim", "wrong_prefix")
    assert {name for name, _ in faults_of(result)} <= {"victim", "salted"}
    assert report(tmp_path / "tap", "--req", "same_weights").code == 0
