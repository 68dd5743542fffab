"""Sampled tokens and returned logprobs against each request's own settings, on real vLLM."""

import pytest
import torch

from fixtures.script import around, play
from tests.hooks.vllm.scripts import IN_ORDER, SMOL, drafts, faults_of, ids, name_of

pytestmark = pytest.mark.vllm

HOT = {"temperature": 1.5, "seed": 1}
SETTINGS = {
    "greedy": {},
    "plain": HOT,
    "top_k": HOT | {"top_k": 3},
    "wide_top_k": HOT | {"top_k": 100},
    "top_p": HOT | {"top_p": 0.5},
    "min_p": HOT | {"min_p": 0.3},
    "all": HOT | {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3},
    "allowed": HOT | {"allowed_token_ids": [5, 6, 7, 200]},
    "penalties": {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3},
    "rewarded": HOT | {"frequency_penalty": -1.0, "top_k": 5},
    "biased": {"logit_bias": {9: 6.0, 10: -5.0}},
    "min_tokens": {"min_tokens": 3, "stop_token_ids": list(range(128))},
}
WITH_DRAFTS = [name for name, own in SETTINGS.items() if not own.keys() & {"min_p", "logit_bias"}]
ROOM = {"max_num_seqs": 16}


def every_setting(stage):
    yield
    with_drafts = stage.llm.llm_engine.vllm_config.speculative_config
    for number, name in enumerate(WITH_DRAFTS if with_drafts else SETTINGS):
        stage.send(name, [5, 6, 7] * 3 + [number], 8, **SETTINGS[name])


@pytest.mark.parametrize(
    "engine",
    [
        {"logprobs_mode": "processed_logprobs"},
        {"logprobs_mode": "raw_logits"},
        {"logprobs_mode": "processed_logits"},
        {"logprobs_mode": "processed_logprobs"} | drafts(2),
    ],
    ids=str,
)
def test_healthy_tokens_and_logprobs_are_checked(engines, tmp_path, report, engine):
    outputs = play(engines, every_setting, "mistral", tmp_path, False, engine=engine | ROOM | {"dtype": "bfloat16"})
    result, total = report(tmp_path / "tap"), sum(len(own["tokens"]) for own in outputs.values())
    assert result.code == 0, result.findings
    assert result.rows["sampler"] >= total
    assert result.rows["logprobs"] >= total - 8  # a reward can lift any token, so what top-k keeps is not known


def truncation_left_out(stage):
    """As when a kernel reads another row's settings. The temperature is right, so only the token shows it."""
    yield
    states = stage.runner.sampler.sampling_states
    for name in ("top_k", "top_p", "min_p"):
        for req in (name, f"healthy_{name}"):
            stage.send(req, ids(len(req), 5), 16, logprobs=None, **SETTINGS[name])
    stage.step(1)
    for _ in range(15):
        for name, neutral in (("top_k", 256), ("top_p", 1), ("min_p", 0)):
            getattr(states, name).gpu[stage.req_index(name)] = neutral
        stage.step(1)


def test_a_token_outside_its_own_top_k_top_p_or_min_p(engines, tmp_path, report):
    play(engines, truncation_left_out, "mistral", tmp_path, True, engine=IN_ORDER)
    found = {(name_of(fault["req"]), fault["evidence"]["reason"]) for fault in report(tmp_path / "tap").faults}
    assert found == {(name, name) for name in ("top_k", "top_p", "min_p")}


def drafts_resampled_without_top_k(stage):
    yield
    stage.send("victim", [5, 6, 7] * 5, 16, **SETTINGS["top_k"])
    stage.send("healthy", [5, 6, 7] * 4, 16, **SETTINGS["top_k"])
    stage.step(2)
    while (index := stage.req_index("victim")) is not None and len(stage.outputs["victim"]["tokens"]) < 16:
        stage.runner.sampler.sampling_states.top_k.gpu[index] = 256
        stage.step(1)


def test_through_rejected_drafts(engines, tmp_path, report):
    play(engines, drafts_resampled_without_top_k, "mistral", tmp_path, True, engine=drafts(2))
    assert faults_of(report(tmp_path / "tap")) == {("victim", "sampler")}


def wrong_seed_and_logprob(stage):
    yield
    for name in ("one", "same", "reseeded"):
        stage.send(name, ids(1, 6), 8, logprobs=None, **HOT)
    stage.send("other_seed", ids(1, 6), 8, logprobs=None, **HOT | {"seed": 2})
    stage.send("shifted", ids(2, 6), 8, **HOT)
    stage.step(2)

    @around(type(stage.runner.sampler), "__call__")
    def _(sample, sampler, *args, **kwargs):
        sampler.sampling_states.seeds.gpu[stage.req_index("reseeded")] = 99
        output = sample(sampler, *args, **kwargs)
        output.logprobs_tensors.logprobs.sub_(0.02)
        return output


def test_twins_with_one_seed_and_a_logprob_that_is_a_little_off(engines, tmp_path, report):
    play(engines, wrong_seed_and_logprob, "mistral", tmp_path, True, engine=IN_ORDER)
    result = report(tmp_path / "tap")
    reqs = {
        (name_of(fault["req"]), name_of(fault["other_req"])): fault["evidence"].get("reason", fault["kind"])
        for fault in result.faults
    }
    assert reqs == {("reseeded", "one"): "seed", ("shifted", None): "logprob_mismatch"}
    assert result.rows["seeds"] >= 10


def runner_up_under_top_p(stage):
    """The model is sure of the next word, so top-p leaves no other."""
    yield
    prompt = stage.llm.get_tokenizer().encode("One, two, three, four, five, six, seven, eight,")

    @around(stage.runner.sampler, "sample")
    def _(sample, logits, *args, **kwargs):
        second = logits.topk(2).indices[:, 1]
        sampled, processed = sample(logits, *args, **kwargs)
        return torch.where(torch.arange(len(sampled)) == 1, second, sampled), processed

    for name in ("healthy", "victim"):
        stage.send(name, prompt, 1, salt=name, temperature=0.7, top_p=0.6)


def test_the_second_best_token_of_a_pretrained_model(engines, tmp_path, report):
    play(engines, runner_up_under_top_p, SMOL, tmp_path, True, engine=IN_ORDER | {"dtype": "bfloat16"})
    result = report(tmp_path / "tap")
    assert (faults_of(result), result.findings[0]["evidence"]["reason"]) == ({("victim", "sampler")}, "top_p")
