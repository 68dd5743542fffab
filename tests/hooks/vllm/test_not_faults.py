"""Healthy behaviour that resembles a fault, on real vLLM. Each test shows that it happened, and that it was checked.

test_healthy.py has rounding by batch, chunk and rank, and sharded tensors. test_deployments.py has replicas.
"""

import json

import pytest

from fixtures.engines import Request

pytestmark = pytest.mark.vllm

IN_ORDER = {"async_scheduling": False}
DRAFTS = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def ask(name, prompt, tokens, after=0, **params):
    return Request(name, list(prompt), {"max_tokens": tokens, "logprobs": None} | params, after)


def steps(tap, rank=0):
    lines = map(json.loads, (tap / f"tap-rank{rank}.jsonl").read_text().splitlines())
    return [line for line in lines if "reqs" in line]


def admissions(tap):
    return [(new["req"].rpartition("-")[0], new["cached"]) for step in steps(tap) for new in step["admitted"]]


def slots(tap, group=0):
    return [slot for step in steps(tap) for slot in step["slots"][group]]


@pytest.fixture
def clean(tap, report):
    """Asserts a clean report in which every row of every step was checked, and returns it."""

    def check(**rows):
        result, total = report(tap), sum(len(step["tokens"]) for step in steps(tap))
        assert (result.code, result.faults) == (0, []), result.findings
        expected = {"counters": total, "positions": total, "fed": total, "slots": total} | rows
        assert {name: result.rows.get(name) for name in expected} == expected
        assert result.rows.keys() >= {"nonfinite", "frozen", "cache", "weights"}
        return result

    return check


def test_a_flip_at_a_near_tie_and_all_that_follows(record, clean):
    # Every token gets a double whose logit differs by less than rounding does.
    doubles = """
import torch
head = llm.apply_model(lambda model: model.lm_head.weight.data)[0]
head[1::2] = head[::2] * (1 + 1e-7 * torch.randn_like(head[::2]))
"""
    requests = [ask("a", range(30), 24), ask("b", range(30), 24, after=2), ask("crowd", range(50, 75), 4, after=2)]
    engine = {"max_num_batched_tokens": 32, "enable_prefix_caching": False}
    tokens = record("mistral", requests, "deep", engine=engine, between={0: doubles}).tokens
    parting = next(i for i, (a, b) in enumerate(zip(tokens["a"], tokens["b"], strict=True)) if a != b)
    assert tokens["a"][parting] ^ 1 == tokens["b"][parting]
    assert 0 < clean(sampler=52).rows["pairs"] <= 30 + parting


def test_sampling_penalties_and_masked_logits(record, clean):
    mask = """
def mask(module, args, logits):
    logits[:, 100:] = -float("inf")
llm.apply_model(lambda model: model.logits_processor.register_forward_hook(mask))
"""
    requests = [
        *(ask(f"sampled{seed}", [6, 7], 6, temperature=2.0, top_p=0.95, seed=seed) for seed in (1, 2)),
        ask("penalised", [5, 6, 7] * 4, 6, repetition_penalty=5.0, frequency_penalty=2.0),
        ask("biased", [1, 2], 6, logit_bias={7: 100.0}),
        ask("allowed", [3, 4], 6, allowed_token_ids=[11]),
    ]
    tokens = record("mistral", requests, between={0: mask}).tokens
    assert (tokens["sampled1"] != tokens["sampled2"], tokens["biased"], tokens["allowed"]) == (True, [7] * 6, [11] * 6)
    assert max(max(each) for each in tokens.values()) < 100
    clean(sampler=30, nonfinite=45)


def test_a_grammar(record, clean):
    choice = {"structured_outputs": {"choice": ["purple monkey dishwasher"]}, "ignore_eos": False, "detokenize": True}
    requests = [ask("bound", [504, 3575, 282, 4649, 314], 4, **choice), ask("free", [504, 3575, 282, 4649, 314], 4)]
    tokens = record("HuggingFaceTB/SmolLM2-135M-Instruct", requests, engine=IN_ORDER).tokens
    assert tokens["bound"][0] != tokens["free"][0]
    clean(sampler=8, pairs=5)


def test_padding_with_nan_and_no_slot(record, clean):
    # As for a CUDA graph, each batch is padded to a multiple of 8 tokens.
    pad = """
from dataclasses import replace
from vllm.v1.worker.gpu import model_runner
dispatch = model_runner.dispatch_cg_and_sync_dp
def padded(*args, **kwargs):
    batch, sync = dispatch(*args, **kwargs)
    return replace(batch, num_tokens=batch.num_tokens // 8 * 8 + 8), sync
model_runner.dispatch_cg_and_sync_dp = padded
runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
def poison(module, args, hidden):
    padding = runner.block_tables.slot_mappings[0, : len(hidden)] == -1
    hidden[padding] = float("nan")
    print("padding rows:", int(padding.sum()))
runner.model.model.embed_tokens.register_forward_hook(poison)
"""
    served = record("mistral", [ask("a", range(5), 6), ask("b", range(5), 6)], "deep", between={0: pad})
    assert served.log.count("padding rows: 6") == 6
    clean(nonfinite=20, pairs=10, sampler=12)


def test_shared_blocks_reused_slots_and_an_abort(record, tap, clean):
    shared = [ask(f"reader{i}", [*range(64), i], 3, after=2) for i in range(3)]
    later = [ask(f"later{i}", range(100 + i, 140 + i), 3, after=7 + 3 * i) for i in range(4)]
    aborted = Request("aborted", list(range(9, 40)), {"max_tokens": 50}, abort_after=4)
    served = record(
        "llama", [ask("writer", range(70), 4), aborted, *shared, *later], engine={"num_gpu_blocks_override": 9}
    )
    assert [cached for req, cached in admissions(tap) if "reader" in req] == [64] * 3
    assert len(slots(tap)) > len(set(slots(tap)))
    assert 0 < len(served.tokens["aborted"]) < 6
    result = clean(prefix=3 * 64)
    assert result.rows["cache"] >= len(slots(tap))


def test_a_sliding_window_that_overwrites_its_blocks(record, tap, clean):
    engine = {"block_size": 16, "max_model_len": 80, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 10}
    record("gemma", [ask("long", range(66), 14)], engine=engine | {"enable_prefix_caching": False})
    everywhere = slots(tap, 0) + slots(tap, 1)
    assert len(everywhere) > len(set(everywhere))
    clean(slots=2 * 79, sampler=14)


@pytest.mark.parametrize("model", ["mamba", "gdn"])
def test_state_that_moves_to_another_block(record, tap, clean, model):
    engine = {"enable_prefix_caching": True, "max_model_len": 256, "block_size": 16, **IN_ORDER}
    show = {1: "print('page:', llm.llm_engine.vllm_config.cache_config.block_size)"}
    served = record(model, [ask("a", range(62), 5), ask("b", [*range(62), 7], 2, after=6)], engine=engine, between=show)
    page = int(served.log.split("page: ")[1].split()[0])
    assert admissions(tap) == [("a", 0), ("b", 62 // page * page)]
    assert clean(sampler=7).rows["state"] >= 5


def test_preemption(record, tap, clean):
    requests = [ask(f"r{i}", range(i, i + 30), 40) for i in range(3)]
    record("llama", requests, engine={"num_gpu_blocks_override": 6, "enable_prefix_caching": False})
    assert len(admissions(tap)) > len(requests)
    assert clean(sampler=120).rows["pairs"] >= 15  # a resumed request against its own first pass


def test_rejected_drafts_and_optimistic_counters(record, tap, clean):
    requests = [ask(name, [5, 6, 7] * 6, 30) for name in ("a", "b")]
    served = record("llama", requests, "deep", engine={"speculative_config": DRAFTS, "async_scheduling": True})
    assert any(step["host_computed"] > step["device_computed"] for step in steps(tap))
    assert len(slots(tap)) > len(set(slots(tap)))
    picks = sum(len(step["samples"]["sampled"]) for step in steps(tap))
    result = clean(sampler=picks, fed=2 * 18 + picks - 2)
    assert [token["token"] for token in result.json["tokens"][0]["tokens"]][:30] == served.tokens["a"]


def test_blocks_from_a_kv_connector(record, tap, tmp_path, clean):
    extra = {"shared_storage_path": str(tmp_path / "pages")}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    engine = {"kv_transfer_config": connector, "enable_prefix_caching": False, "num_gpu_blocks_override": 5}
    requests = [ask("saves", range(70), 3), ask("other", range(99, 169), 3, 4), ask("loads", range(70), 3, 8)]
    tokens = record("mistral", requests, engine=engine).tokens
    assert (admissions(tap)[-1], tokens["loads"]) == (("loads", 64), tokens["saves"])
    clean(pairs=8, sampler=9)


def test_a_hit_on_blocks_from_older_weights_is_a_note(record, clean):
    update = """
import torch
llm.apply_model(lambda model: model.load_weights([("model.layers.0.input_layernorm.weight", torch.rand(128))]))
"""
    record("mistral", [ask("old", range(70), 2), ask("new", range(70), 2, after=4)], between={4: update})
    assert "old_weights_prefix" in clean(prefix=64).kinds
