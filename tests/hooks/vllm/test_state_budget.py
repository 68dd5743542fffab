"""Recurrent states under the audit budget, on real vLLM."""

import re

import pytest

from fixtures.engines import Request
from fixtures.faults import Fault

pytestmark = pytest.mark.vllm

DRAFTS = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
# A state takes 16 KB. Half of the budget is for states, which are read before and after the forward pass.
THREE_STATES = {"VLLM_TAP_AUDIT_MB": str(3 * 16 * 4 / 1024)}
NUDGE = """
import torch
layer = llm.llm_engine.vllm_config.compilation_config.static_forward_context["model.layers.1.linear_attn"]
with torch.inference_mode():
    layer.kv_cache[1].view(len(layer.kv_cache[1]), -1)[:, 1000] += 0.01
"""


def ask(name, prompt, tokens=12, after=0):
    return Request(name, list(prompt), {"max_tokens": tokens, "temperature": 1, "seed": 3, "logprobs": None}, after)


def unread_share(result):
    found = re.search(r"([\d.]+)% of the recurrent states' elements", result.unchecked)
    return float(found[1]) if found else 0


@pytest.mark.parametrize(
    ("level", "engine"),
    [("guard", {"dtype": "bfloat16"}), ("light", {"enable_prefix_caching": True, "speculative_config": DRAFTS})],
)
def test_healthy_states_are_clean_and_the_unread_share_is_given(record, tap, report, level, engine):
    prompt = [5, 6, 7] * 50
    requests = [ask("a", prompt), ask("twin", prompt), ask("other", range(9), 5), ask("late twin", prompt, after=5)]
    record("gdn", requests, level, env=THREE_STATES, engine=engine, config=LAYERS)
    result = report(tap)
    assert (result.code, result.findings) == (0, [])
    assert 50 < unread_share(result) < 100
    assert result.rows["state"] >= 20
    assert "taken in turn" in result.unchecked
    assert "not taken in" not in result.unchecked


def test_runs_that_read_different_states_compare(engines, tmp_path, cli):
    for name, env in (("whole", {}), ("in turn", THREE_STATES)):
        env = env | {"VLLM_TAP": "1", "VLLM_TAP_DIR": str(tmp_path / name)}
        engines.run("gdn", [ask("a", range(9)), ask("b", range(9, 20))], env=env, config=LAYERS)
    assert unread_share(cli(tmp_path / "whole", "--json")) == 0
    compared = cli("diff", tmp_path / "whole", tmp_path / "in turn", "--json")
    assert (compared.code, compared.findings) == (0, [])


def test_a_swapped_state_is_found_with_no_budget_at_all(record, tap, report):
    swap = Fault("overwritten_state", "victim", step=4, layer=1, other="source", index=1)
    requests = [ask("victim", range(9), 6), ask("source", range(20, 29), 6)]
    record("gdn", requests, env={"VLLM_TAP_AUDIT_MB": "0"}, faults=[swap], config=LAYERS)
    result = report(tap)
    assert result.first("kind", "step", "checkpoint") == ("state_changed", 4, "L1.state")
    assert (result.findings[0]["other_req"][:6], unread_share(result)) == ("source", 100)


def test_one_changed_element_is_found_in_its_state_s_turn(record, tap, report):
    """Two requests have six states and six windows, so the turn comes within four steps."""
    requests, engine = [ask("a", range(9)), ask("b", range(20, 29))], {"async_scheduling": False}
    record("gdn", requests, env=THREE_STATES, between=dict.fromkeys(range(3, 7), NUDGE), config=LAYERS, engine=engine)
    faults = report(tap).faults
    assert {(each["kind"], each["checkpoint"], each["req"][0]) for each in faults} == {
        ("state_changed", "L1.state", req) for req in "ab"
    }
    assert not any(each.get("other_req") for each in faults)
