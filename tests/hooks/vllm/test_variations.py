"""The gallery's faults in other places: prefill chunks, sliding windows, hybrids, 16 bits and a single shard.

One run holds many faults, each in a request of its own. GALLERY_SEED draws other steps, layers and rows.
"""

import os
import random
from dataclasses import dataclass, field

import pytest

from fixtures.engines import Request
from fixtures.faults import Fault

pytestmark = pytest.mark.vllm

IN_ORDER = {"async_scheduling": False}
TP2 = {"tensor_parallel_size": 2}
DECODES = 3


@dataclass
class Run:
    model: str
    paged: tuple  # layers
    recurrent: tuple = ()
    engine: dict = field(default_factory=dict)
    chunk: int = 12
    chunks: int = 3

    def computed_before(self, step):
        return min(step - 1, self.chunks) * self.chunk + max(step - 1 - self.chunks, 0)


RUNS = [
    Run("gemma", (0, 1, 2, 3), engine=TP2 | {"dtype": "bfloat16"}),
    Run("llama", (0, 1, 2, 3), engine={"pipeline_parallel_size": 2, "dtype": "float16"}),
    Run("mla", (0, 1), chunk=34, chunks=1),  # on a CPU, vLLM does not chunk MLA
    Run("gdn", (1,), (0,), TP2, chunk=4),
]


def plant(rng, run):
    """Each fault, with what the first finding on its request should say."""

    def step(first=2):
        return rng.randint(first, run.chunks + DECODES)

    def rank():
        return rng.randrange(2) if "tensor_parallel_size" in run.engine else None

    for kind in ("bit_flip", "zeroed_page"):
        when, layer = step(), rng.choice(run.paged)
        pos = rng.randrange(run.computed_before(when))
        fault = Fault(kind, kind, when, rank(), layer, pos=pos, index=rng.randrange(1 << 20))
        yield fault, {"kind": "kv_changed", "layer": layer} | ({"pos": pos} if kind == "bit_flip" else {})
    for kind, found, first in [
        ("no_slot", "bad_slot", 1),
        ("token", "wrong_token_fed", 1),
        ("restarted_positions", "position_break", 2),
        ("counter", "host_dev_mismatch", run.chunks + 1),
        ("runner_up", "sampler", run.chunks),
    ]:
        yield (fault := Fault(kind, kind, step(first))), {"kind": found, "step": fault.step}
    for layer in run.recurrent:
        fault = Fault("overwritten_state", "state", step(), rank(), layer, index=rng.randrange(2), other="fine")
        yield fault, {"kind": "state_changed", "step": fault.step, "layer": layer}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.model)
def test_each_request_is_blamed_for_its_own_fault(record, tap, report, run):
    rng = random.Random(run.model + os.getenv("GALLERY_SEED", "0"))
    planted = list(plant(rng, run))
    names = rng.sample([*(fault.req for fault, _ in planted), "fine"], len(planted) + 1)
    params = {"max_tokens": DECODES + 1, "logprobs": None}
    requests = [Request(name, rng.choices(range(256), k=run.chunk * run.chunks), params) for name in names]
    engine = IN_ORDER | run.engine | {"long_prefill_token_threshold": run.chunk, "max_num_seqs": len(names)}
    record(run.model, requests, engine=engine, faults=[fault for fault, _ in planted])

    faults = report(tap).faults
    for fault, expected in planted:
        expected |= {} if fault.rank is None else {"ranks": [fault.rank]}
        first = next((found for found in faults if found["req"].startswith(fault.req)), {})
        assert {key: first.get(key) for key in expected} == expected, (fault, first.get("message"))
    assert not [found for found in faults if found["req"].startswith("fine")]


def test_inherited_state_in_an_moe_hybrid_with_two_twins_in_turn(record, tap, report):
    config = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    twins = [Request(name, [5, 9, 200], {"max_tokens": 1}, after) for after, name in enumerate(["twin", "victim"])]
    fault = Fault("inherited_state", "victim", 2, layer=2, other="twin")
    record("gdn", twins, engine=IN_ORDER, config=config, faults=[fault])
    assert report(tap).first("kind", "severity", "step", "layer") == ("pair_split", "fault", 2, 2)
    assert report(tap).findings[0]["req"].startswith("victim")


def test_a_block_that_changes_while_it_waits_in_the_prefix_cache(record, tap, report):
    inject = """
import torch
layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
with torch.inference_mode():
    layers["model.layers.2.self_attn.attn"].kv_cache[1:, 0, 5, 0] += 1
"""
    requests = [Request(name, list(range(40)), {"max_tokens": 2}, 6 * i) for i, name in enumerate(["writer", "reader"])]
    requests.append(Request("between", [1], {"max_tokens": 1}, 3))
    record("mistral", requests, engine=IN_ORDER, between={6: inject})
    first = report(tap).findings[0]
    assert (first["kind"], first["layer"], first["pos"], first["req"][:6]) == ("kv_changed", 2, 5, "reader")
    assert first["evidence"]["writer"].startswith("writer")


def test_writes_that_never_land_beside_tokens_with_no_embedding(record, tap, report):
    blank = "llm.apply_model(lambda model: model.model.embed_tokens.weight.data[:4].zero_())"
    requests = [Request("victim", [7, 8], {"max_tokens": 8}), Request("blank", [9, 0, 1, 2, 3], {"max_tokens": 2})]
    engine = {"long_prefill_token_threshold": 1}
    record("mistral", requests, engine=engine, between={0: blank}, faults=[Fault("lost_write", "victim", 3, layer=2)])
    assert [(fault["kind"], fault["req"][:6], fault["layer"]) for fault in report(tap).faults] == [
        ("frozen", "victim", 2)
    ]


def test_twins_a_step_apart_in_a_16_bit_moe_model(record, tap, report):
    """They are never in lockstep. But their routes are the same, so no flip explains the split."""
    twins = [Request(name, [5, 9, 200], {"max_tokens": 4}, after) for after, name in enumerate(["twin", "victim"])]
    fault = Fault("scale", "victim", 4, layer=1, module="self_attn.o_proj", factor=3)
    record("moe", twins, "deep", engine=IN_ORDER | {"dtype": "bfloat16"}, faults=[fault])
    assert report(tap).first("severity", "step", "checkpoint") == ("fault", 4, "L1.attn.out")
    assert report(tap, "--steps", "1-3").code == 0


def test_a_state_that_changes_while_it_waits_in_the_prefix_cache(record, tap, report):
    inject = """
import torch
from vllm.v1.core.kv_cache_utils import get_group_id
name, cache = "model.layers.0.mixer", llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
groups = cache.kv_cache_config.kv_cache_groups
for block in cache.block_pool.blocks:
    if block.block_hash and name in groups[get_group_id(block.block_hash)].layer_names:
        with torch.inference_mode():
            llm.llm_engine.vllm_config.compilation_config.static_forward_context[name].kv_cache[1][block.block_id] *= 2
"""
    requests = [
        Request("writer", list(range(48)), {"max_tokens": 3}),
        Request("reader", list(range(62)), {"max_tokens": 1}, after=6),
    ]
    engine = IN_ORDER | {"enable_prefix_caching": True, "max_model_len": 256, "block_size": 16}
    record("mamba", requests, engine=engine, between={6: inject})
    assert report(tap).first("kind", "checkpoint") == ("state_changed", "L0.state")
    assert report(tap).findings[0]["req"].startswith("reader")
