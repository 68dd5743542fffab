"""The rig is a fair stand-in: on it, vLLM gives transformers' tokens. hooks/vllm/test_families.py has GLM-5.3."""

import subprocess
import sys

import pytest
import torch

from fixtures.engines import Request

pytestmark = pytest.mark.vllm

PROMPT = [5, 9, 200, 17, 33]


@pytest.mark.parametrize("name", ["llama", "moe", "mla", "mamba", "gdn"])
def test_greedy_tokens_match(engines, name):
    from fixtures import models

    expected = models.build(name).generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=6)
    served = engines.run(name, [Request(req, PROMPT, {"max_tokens": 6}) for req in "ab"])
    assert served.tokens == dict.fromkeys("ab", expected[0, -6:].tolist())


def test_it_is_not_active_unless_asked_for():
    code = "from importlib.metadata import entry_points as e; print(list(e(group='vllm.platform_plugins')))"
    assert subprocess.check_output([sys.executable, "-I", "-c", code], text=True) == "[]\n"


def test_the_tap_is_right_on_vllms_own_sampler_kernels(engines, record, tap, report):
    params = {"greedy": {}, "hot": {"temperature": 1.5, "seed": 1}}
    requests = [Request(req, PROMPT, {"max_tokens": 6} | own) for req, own in params.items()]
    kernels = {"RIG_SAMPLER": "triton"}
    in_torch, untapped = engines.run("llama", requests), engines.run("llama", requests, env=kernels)
    tapped = record("llama", requests, env=kernels)
    assert (tapped.tokens, tapped.logprobs) == (untapped.tokens, untapped.logprobs)
    result = report(tap)
    assert (result.code, result.rows["sampler"]) == (0, 12)
    assert {
        line["req"].partition("-")[0]: [t["token"] for t in line["tokens"]] for line in result.json["tokens"]
    } == tapped.tokens
    assert in_torch.tokens["greedy"] == untapped.tokens["greedy"]
    assert in_torch.logprobs["greedy"] == [pytest.approx(top, abs=1e-4) for top in untapped.logprobs["greedy"]]
    assert in_torch.tokens["hot"] != untapped.tokens["hot"]  # other noise, so the kernels did run
