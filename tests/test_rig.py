"""The rig is a fair stand-in: on it, vLLM gives transformers' tokens for every family."""

import subprocess
import sys

import pytest
import torch

from fixtures.engines import Engines, Request

pytestmark = pytest.mark.vllm

PROMPT = [5, 9, 200, 17, 33]


def assert_same_tokens(engines, name, env=None):
    from fixtures import models

    expected = models.build(name).generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=6)
    served = engines.run(name, [Request(req, PROMPT, {"max_tokens": 6}) for req in "ab"], env=env)
    assert served.tokens == dict.fromkeys("ab", expected[0, -6:].tolist())


@pytest.mark.parametrize("name", ["llama", "moe", "mla", "mamba", "gdn"])
def test_greedy_tokens_match(engines, name):
    assert_same_tokens(engines, name)


def test_glm5next_with_the_tap_on(tmp_path, tap, report):
    with Engines(tmp_path, torchvision=True) as engines:
        assert_same_tokens(engines, "kda", {"VLLM_TAP": "deep", "VLLM_TAP_DIR": str(tap)})
    assert (report(tap).code, report(tap).rows["pairs"]) == (0, 10)
    assert "layer are not read" in report(tap).unchecked


def test_it_is_not_active_unless_asked_for():
    code = "from importlib.metadata import entry_points as e; print(list(e(group='vllm.platform_plugins')))"
    assert subprocess.check_output([sys.executable, "-I", "-c", code], text=True) == "[]\n"
