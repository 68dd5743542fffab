"""Blocks that several requests read: a shared prefix, a recurrent state and the null block."""

import pytest
import torch

from fixtures.script import play, rewrite
from tests.hooks.vllm.scripts import IN_ORDER, SMOL, ids, name_of

pytestmark = pytest.mark.vllm

READERS = ["writer", "reader1", "reader2", "reader3", "later"]


def cache_of(stage, layer):
    return [module for module in stage.runner.model.modules() if hasattr(module, "impl")][layer].kv_cache


def zeroed_system_prompt(stage):
    yield
    encode = stage.llm.get_tokenizer().encode
    system = encode("You are a careful assistant. Answer in plain words, keep to the facts, and say so if in doubt.")
    stage.send("finished", system + encode(" Hello."), 1, logprobs=None)
    stage.step()
    stage.send("bystander", encode("The capital of France is"), 6, logprobs=None)
    for name in READERS[:4]:
        stage.send(name, system + encode(f" Who is {name}?"), 6, logprobs=None)
    stage.step(2)
    cache_of(stage, 3)[stage.runner.block_tables.block_tables[0].gpu[stage.req_index("writer"), 0]] = 0
    stage.step()
    stage.send("later", system + encode(" And now?"), 2, logprobs=None)


def test_every_reader_of_a_damaged_block_is_a_victim(engines, tmp_path, report):
    play(engines, zeroed_system_prompt, SMOL, tmp_path, True, engine=IN_ORDER | {"dtype": "bfloat16", "block_size": 16})
    tap = tmp_path / "tap"
    assert report(tap).first("kind", "layer") == ("kv_changed", 3)
    assert sorted(map(name_of, report(tap).findings[0]["victims"])) == sorted(READERS)
    for name in READERS:
        first = report(tap, "--req", name).faults[0]
        assert (name_of(first["req"]), first["kind"]) == (name, "kv_changed")
    assert [report(tap, "--req", name).code for name in ("bystander", "finished")] == [0, 0]


def nan_in_the_null_block(stage):
    yield
    stage.send("before", ids(1, 8), 2)
    stage.step()
    stage.send("during", ids(2, 8), 6)
    stage.step(2)
    cache_of(stage, 1)[0, 0, 3, 5] = torch.nan


def test_a_nan_in_the_null_block(engines, tmp_path, report):
    play(engines, nan_in_the_null_block, "mistral", tmp_path, True, engine=IN_ORDER)
    result = report(tmp_path / "tap")
    assert (result.kinds, result.first("layer", "title")) == (["nonfinite"], (1, "the null block is not finite"))
    assert [report(tmp_path / "tap", "--req", name).code for name in ("before", "during")] == [0, 1]


def hit_on_a_state_of_the_same_step(stage):
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager

    if stage.broken:
        rewrite(MambaManager, "get_num_blocks_to_allocate", "in self.cached_blocks_this_step", "in ()")
    yield
    page = stage.llm.llm_engine.vllm_config.cache_config.block_size
    stage.send("writer", ids(1, page), 2)
    stage.send("victim", ids(1, page) + ids(2, 3), 2)


@pytest.mark.parametrize("broken", [False, True])
def test_a_hit_on_a_state_that_nobody_has_written(engines, tmp_path, report, broken):
    engine = IN_ORDER | {"enable_prefix_caching": True, "max_model_len": 256, "block_size": 16}
    play(engines, hit_on_a_state_of_the_same_step, "mamba", tmp_path, broken, engine=engine)
    result = report(tmp_path / "tap")
    assert result.rows["prefix"] > 0
    assert [(name_of(fault["req"]), fault["kind"]) for fault in result.faults[:1]] == [
        ("victim", "state_changed")
    ] * broken
