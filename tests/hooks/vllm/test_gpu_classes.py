"""The classes that vLLM picks only on a GPU, and the garbage and the scales that a GPU leaves."""

import json

import pytest

from fixtures.engines import Engines, Request
from fixtures.faults import Fault
from tapreport.tap.format.fingerprints import unpack
from tests.hooks.vllm.headers import checkpoints
from tests.hooks.vllm.test_families import LAST, PROMPT, RAW, blind_spots, negated, twins

pytestmark = pytest.mark.vllm

GARBAGE = "from fixtures.rig import garbage; garbage.enable()\n"
CUDA = "from fixtures.rig import cuda_models; cuda_models."
PACKED = RAW | {"kv_cache_dtype": "fp8_ds_mla", "dtype": "bfloat16"}
READ = """FLASH_ATTN FLASH_ATTN_DIFFKV FLASHINFER FLASHINFER_TS FLEX_ATTENTION HPC_ATTN ROCM_RDNA_ATTN STEP5_DSA
TRITON_ATTN TRITON_ATTN_DIFFKV TRITON_FLASH_ATTN TRITON_FLASHINFER"""
MLA = """AMX_MLA CPU_MLA CUTLASS_MLA FLASH_ATTN_MLA FLASH_ATTN_MLA_SPARSE FLASH_ATTN_MLA_SPARSE_FA4 FLASHINFER_MLA
FLASHINFER_MLA_SPARSE FLASHINFER_MLA_SPARSE_SM120 FLASHINFER_MLA_SPARSE_SM90 FLASHMLA FLASHMLA_SPARSE ROCM_AITER_MLA
ROCM_AITER_MLA_SPARSE ROCM_AITER_TRITON_MLA TOKENSPEED_MLA TRITON_MLA XPU_MLA_SPARSE"""
UNLESS_SHUFFLED = "ROCM_AITER_FA ROCM_AITER_UNIFIED_ATTN"
UNREAD = """B12X CPU_ATTN CUTLASS_MSA HALF_KNOWN MINIMAX_M3_SPARSE NEMOTRON_SHORTCUT_SDSA ROCM_ATTN ROCM_OCTAVE
ROCM_SEGMENTED_ATTN TRITON_MSA TURBOQUANT ULTRAQUANT"""


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with Engines(tmp_path_factory.mktemp("engines"), torchvision=True) as running:
        yield running


def test_each_backend_and_cache_dtype_is_read_or_named(engines):
    log = engines.run(
        "mistral", [], between={0: "from tests.hooks.vllm import gpu_classes; gpu_classes.describe()"}
    ).log
    found = json.loads(log.partition("described:")[2].splitlines()[0])
    always = dict.fromkeys(f"{READ} {MLA}".split(), True) | dict.fromkeys(UNREAD.split(), False)
    assert found["backends"] == always | dict.fromkeys(UNLESS_SHUFFLED.split(), True)
    assert found["shuffled"] == always | dict.fromkeys(UNLESS_SHUFFLED.split(), False)
    assert found["attention"] == ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"]
    assert found["mla"] == [*found["attention"], "fp8_ds_mla"]


def test_a_composite_backend_with_an_fp8_cache(record, tap, report):
    compose = """
from vllm.platforms import current_platform
from vllm.v1.attention.backends import composite
from fixtures.rig import attention
attention.Both = composite.create_composite_attention_backend(
    attention.TorchBackend, type("Causal", (attention.TorchBackend,), {"__module__": attention.__name__}), name="Both",
    backend_name="TRITON_FLASH_ATTN", module=attention.__name__, routing_policy=composite.MMPrefixAttentionRouting)
type(current_platform).get_attn_backend_cls = lambda *args, **kwargs: "fixtures.rig.attention.Both"
"""
    fault = Fault("bit_flip", "victim", LAST, layer=1, pos=2, index=7)
    engine = PACKED | {"kv_cache_dtype": "fp8"}
    served = record("gemma", twins("victim"), "ops", engine=engine, setup=GARBAGE + compose, faults=[fault])
    assert served.error is None and b"TRITON_FLASH_ATTN" in (tap / "tap-rank0.jsonl").read_bytes()
    healthy = report(tap, "--steps", f"1-{LAST - 1}")
    assert (healthy.code, blind_spots(healthy)) == (0, [])
    assert report(tap, "--req", "victim").first("kind", "checkpoint", "pos") == ("kv_changed", "L1.kv", 2)


def test_qwen3_5_calls_its_mixer_past_forward(engines, record, tap, report):
    fault = negated(0, "linear_attn.out_proj")
    job = {
        "requests": twins("twin-b", "victim"),
        "engine": RAW,
        "setup": f"{GARBAGE}{CUDA}qwen3_5()",
        "faults": [fault],
    }
    assert record("qwen3_5", level="deep", **job).logprobs == engines.run("qwen3_5", **job).logprobs
    healthy = report(tap, "--steps", f"1-{LAST - 1}")
    assert (healthy.code, blind_spots(healthy)) == (0, [])
    assert report(tap).first("kind", "step", "checkpoint") == ("pair_split", LAST, "L0.attn.out")


def test_deepseek_v32_has_its_ops(record, tap, report):
    """Its own kernels write the cache here."""
    places = {"q_b_proj": "L1.mla.q", "o_proj": "L1.attn.out"}
    faults = [negated(1, f"self_attn.{module}", module) for module in places]
    setup = f"{GARBAGE}{CUDA}deepseek_v32()"
    record("dsa", twins("twin-b", *places), "deep", engine=PACKED, setup=setup, faults=faults)
    parts = "attn.in mla.q mla.latent mla.rope kv kv.rope kv.scale idx.topk mla.out attn.out mlp.in mlp.out resid"
    assert [name[3:] for name in checkpoints(tap) if name.startswith("L1")] == parts.split()
    healthy = report(tap, "--steps", f"1-{LAST - 1}")
    unread = "L0 and L1: the cache and op of a DeepseekV32IndexerCache layer are not read"
    assert (healthy.code, blind_spots(healthy)) == (0, [unread])
    for req, place in places.items():
        assert report(tap, "--req", req).first("step", "checkpoint") == (LAST, place)


def test_deepseek_v32_matches_the_reference(record, tap, report):
    record("dsa", [Request("a", PROMPT[:5], {"max_tokens": 2})], "ops", setup=f"{CUDA}deepseek_v32()")
    result = report("reference", tap)
    assert (result.code, result.rows["rows"], "lay it out differently" in result.unchecked) == (0, 6, False)


def test_scales_repeat_and_rounding_tips_them(record, tap, report):
    rounding = """
import torch
noise = torch.Generator().manual_seed(0)
def round_differently(module, args, output):
    output[0].mul_(1 + torch.randn(output[0].shape, generator=noise) / 128)
layer = llm.collective_rpc(lambda worker: worker.model_runner)[0].model.model.layers[1]
layer.self_attn.fused_qkv_a_proj.register_forward_hook(round_differently)
"""
    requests = [Request(name, PROMPT, {"max_tokens": 12}) for name in "abcdefg"]
    served = record("kda", requests, engine=PACKED, setup=GARBAGE, between={0: rounding})
    result = report(tap)
    assert (result.code, result.faults, "FAULT" in served.log) == (0, [], False)
    assert "halved or doubled" in result.unchecked
    column = checkpoints(tap).index("L1.kv.scale")
    steps = [line for line in map(json.loads, (tap / "tap-rank0.jsonl").read_text().splitlines()) if "hash" in line]
    scales = [unpack(step["hash"], "<u8", (7, -1, len(checkpoints(tap))))[..., column] for step in steps]
    assert any((each != each[0]).any() for each in scales)  # some twin's did tip


@pytest.mark.parametrize("model", ["moe", "mla", "mamba", "gdn"])
def test_padding_and_garbage_are_no_fault(record, tap, report, model):
    drafts = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    engine = {"speculative_config": drafts, "num_gpu_blocks_override": 200} if model == "gdn" else {}
    requests = [Request(name, PROMPT[:7], {"max_tokens": 4}, after=after) for after, name in enumerate("abc")]
    record(model, requests, "deep", engine=engine, setup=GARBAGE)
    result = report(tap)
    assert (result.code, result.faults, blind_spots(result)) == (0, [], [])
