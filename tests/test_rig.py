"""The rig is a fair stand-in: on it, vLLM gives transformers' tokens. hooks/test_families.py has GLM-5.3."""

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
