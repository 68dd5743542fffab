"""LoRA adapters on real vLLM: the same tokens under another adapter are another computation."""

import json

import pytest
import torch
from safetensors.torch import save_file

pytestmark = pytest.mark.vllm

ENGINE = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "async_scheduling": False}
SEND = """
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

def send(name, adapter):
    lora = adapter and LoRARequest(str(adapter), adapter, f"{folder}/{adapter}") or None
    params = SamplingParams(temperature=0, max_tokens=3, detokenize=False)
    llm.llm_engine.add_request(name, {"prompt_token_ids": list(range(40))}, params, lora_request=lora)
"""
KEY_WITHOUT_THE_ADAPTER = """
from vllm.v1.core import kv_cache_utils
kv_cache_utils._gen_lora_extra_hash_keys = lambda request: []
"""


@pytest.fixture
def setup(tmp_path):
    """Writes adapters 1 and 2, and returns the source that sends requests for them."""
    for adapter in (1, 2):
        (folder := tmp_path / str(adapter)).mkdir()
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        a, b = 0.2 * torch.randn(2, 8, 128, generator=torch.Generator().manual_seed(adapter))
        stem = "base_model.model.model.layers.0.self_attn.o_proj"
        weights = {f"{stem}.lora_A.weight": a.clone(), f"{stem}.lora_B.weight": b.T.contiguous()}
        save_file(weights, folder / "adapter_model.safetensors")
    return f"folder = {str(tmp_path)!r}\n{SEND}"


def test_only_requests_with_one_adapter_are_twins(record, tap, report, setup):
    sends = {0: "send('base', 0); send('one', 1); send('two', 2)", 4: "send('again', 2)"}
    tokens = record("mistral", [], "deep", engine=ENGINE, setup=setup, between=sends).tokens
    assert tokens["base"] != tokens["one"] != tokens["two"] == tokens["again"]
    result = report(tap)
    assert (result.code, result.faults, result.rows["prefix"], result.rows["pairs"]) == (0, [], 32, 8 + 2)
    assert "old_weights_prefix" not in result.kinds


def test_a_prefix_hit_on_another_adapters_blocks(record, tap, report, setup):
    sends = {0: "send('writer', 1)", 4: "send('victim', 2)"}
    record("mistral", [], engine=ENGINE, setup=setup + KEY_WITHOUT_THE_ADAPTER, between=sends)
    first = report(tap).findings[0]
    assert (first["kind"], first["req"][:6], first["other_req"][:6]) == ("wrong_prefix", "victim", "writer")
