"""The ledger's budgets and gaps, on real vLLM. test_gallery.py has one fault of each kind."""

import pytest

from fixtures.engines import Request
from fixtures.faults import Fault

pytestmark = pytest.mark.vllm

IN_ORDER = {"async_scheduling": False}
DRAFTS = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
ROWS_4 = str(4 * 2048 / 2**20)  # a row of the dense models takes 2 KB


def ask(name, prompt, tokens, after=0, **params):
    return Request(name, list(prompt), {"max_tokens": tokens, "logprobs": None} | params, after)


def test_a_small_budget_finds_a_flip_later_and_counts_what_it_left(record, tap, report):
    flip = Fault("bit_flip", "long", step=3, layer=2, pos=50, index=77)
    record("mistral", [ask("long", range(70), 20)], env={"VLLM_TAP_AUDIT_MB": ROWS_4}, faults=[flip], engine=IN_ORDER)
    result = report(tap)
    assert result.first("kind", "layer", "pos") == ("kv_changed", 2, 50)
    since, seen = result.findings[0]["evidence"]["steps"]
    assert since <= 3 < seen == 2 + 50 // 4
    assert f"{70 + 19 - 8 * 4} rows were freed before they were re-checked" in result.unchecked


def test_the_final_audit_comes_before_a_block_is_reused(record, tap, report):
    """The flip comes after the victim's last step, and the step that ends it gives its blocks to another."""
    requests = [ask("victim", range(40), 3), ask("next", range(100, 200), 2, after=3)]
    engine = IN_ORDER | {"num_gpu_blocks_override": 5, "enable_prefix_caching": False}
    flip = Fault("bit_flip", "victim", step=4, layer=1, pos=33)
    record("mistral", requests, env={"VLLM_TAP_AUDIT_MB": "all"}, faults=[flip], engine=engine)
    result = report(tap)
    assert (result.kinds, result.first("layer", "pos")) == (["kv_changed"], (1, 33))
    assert "unaudited" not in result.unchecked


def test_a_row_that_now_equals_another_names_it(record, tap, report):
    copy = """
import torch
layer = llm.llm_engine.vllm_config.compilation_config.static_forward_context["model.layers.3.self_attn.attn"]
with torch.inference_mode():
    layer.kv_cache[1, :, 4] = layer.kv_cache[2, :, 7]
"""
    record("mistral", [ask("victim", range(9), 6), ask("source", range(20, 29), 6)], between={3: copy}, engine=IN_ORDER)
    first = report(tap).findings[0]
    assert (first["req"][:6], first["pos"], first["layer"], first["step"]) == ("victim", 4, 3, 4)
    assert (first["other_req"][:6], first["evidence"]["other_pos"]) == ("source", 7)


def test_a_flip_inside_a_sliding_window(record, tap, report):
    record("gemma", [ask("a", range(60), 12)], faults=[Fault("bit_flip", "a", step=9, layer=2, pos=64)])
    assert report(tap).first("kind", "step", "layer", "pos") == ("kv_changed", 9, 2, 64)


def test_without_a_budget_the_cache_is_not_called_checked(record, tap, report):
    record("mistral", [ask("a", range(9), 4)], env={"VLLM_TAP_AUDIT_MB": "0"})
    result = report(tap)
    assert ("cache" in result.rows, result.rows["slots"]) == (False, 12)
    assert "12 rows were freed before they were re-checked" in result.unchecked


@pytest.mark.parametrize(
    "broken",
    ["capture.step_buffer.StepBuffer.begin", "writer.ledger.kv_blocks.KVBlockLedger.write"],
    ids=["engine", "writer"],
)
def test_lost_steps_raise_no_alarm_and_the_ledger_recovers(record, tap, report, broken):
    """Blocks change owners in the steps that the ledger misses. A flip after them is still found."""
    module, owner, method = broken.rsplit(".", 2)
    setup = f"""
import itertools
from tapreport.tap import recorder
recorder.CAN_SHARE = False  # so that the writer runs in this process
from tapreport.tap.{module} import {owner} as owner
calls, sound = itertools.count(1), owner.{method}
owner.{method} = lambda *args: 1 / 0 if next(calls) in (3, 4) else sound(*args)
"""
    requests = [ask("a", range(40), 2), ask("b", range(50, 90), 16, after=2), ask("c", range(50, 90), 3, after=4)]
    engine = IN_ORDER | {"num_gpu_blocks_override": 5}
    record("mistral", requests, setup=setup, engine=engine, faults=[Fault("bit_flip", "b-", step=14, pos=3)])
    result = report(tap)
    assert [(fault["kind"], fault["step"], fault["pos"]) for fault in result.faults] == [("kv_changed", 14, 3)]
    assert "ZeroDivisionError" in result.out


def test_rejected_drafts_that_stay_in_a_recurrent_state(record, tap, report):
    keep_every_draft = """
runner = llm.llm_engine.model_executor.driver_worker.model_runner
postprocess = runner.model_state.postprocess_state
runner.model_state.postprocess_state = lambda seats, accepted, *rest: postprocess(seats, accepted * 0 + 3, *rest)
"""
    request = ask("a", [5, 6, 7] * 4, 8, logit_bias={5: 6.0, 6: 6.0})
    record("mamba", [request], engine={"speculative_config": DRAFTS}, between={3: keep_every_draft})
    assert report(tap).first("kind", "layer") == ("state_changed", 0)
