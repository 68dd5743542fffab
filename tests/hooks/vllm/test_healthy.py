"""Healthy runs on real vLLM: the tap changes nothing, and the report is clean for the right reasons."""

from functools import cache

import pytest

from fixtures.engines import Request
from tests.hooks.vllm.headers import header_of

pytestmark = pytest.mark.vllm

LONG = list(range(40, 110))
SHORT = [5, 9, 200, 17, 33]
TOKENS = 6
# Every way to be healthy that one run can hold. Chunks of 48 split LONG, and `hit` finds 64 of its tokens cached.
REQUESTS = [
    Request(name, prompt, {"max_tokens": TOKENS} | params, after)
    for name, prompt, params, after in [
        ("twin-a", SHORT, {}, 0),
        ("twin-b", SHORT, {}, 0),
        ("long", LONG, {}, 0),
        ("late-twin", SHORT, {}, 3),
        ("hit", LONG, {}, 4),
        ("biased", [1, 2], {"logit_bias": {7: 100.0}, "repetition_penalty": 1.5}, 0),
        ("masked", [3, 4], {"allowed_token_ids": [11]}, 0),
        ("sampled", [6, 7], {"temperature": 1.5, "top_k": 50, "seed": 1}, 0),
    ]
]
ROWS = sum(len(request.prompt) + TOKENS - 1 for request in REQUESTS) - 64
UNWRITTEN = len(LONG) - 2 * 16  # the last 16 rows of each of its chunks, of 38 and 32, are written
PARTS = {
    "light": ["kv"],
    "ops": ["attn.q", "attn.k", "attn.v", "kv", "attn.heads"],
    "deep": ["attn.in", "attn.q", "attn.k", "attn.v", "kv", "attn.heads", "attn.out", "mlp.in", "mlp.out", "resid"],
}


def options(tp, model=None):
    backend = {"model_impl": "transformers"} if model == "llama" else {}  # 0.32 would choose a native Llama
    return {"tensor_parallel_size": tp, "max_num_batched_tokens": 48, "async_scheduling": True} | backend


@cache
def untapped(engines, model, tp):
    return engines.run(model, REQUESTS, engine=options(tp, model))


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("level", PARTS)
@pytest.mark.parametrize("model", ["llama", "mistral"], ids=["transformers", "native"])
def test_same_bits_and_a_clean_report(engines, record, tap, report, model, level, tp):
    on, off = record(model, REQUESTS, level, engine=options(tp, model)), untapped(engines, model, tp)
    assert len(on.tokens) == len(REQUESTS)
    assert all(len(tops) == TOKENS for tops in on.logprobs.values())
    assert (on.tokens, on.logprobs) == (off.tokens, off.logprobs)
    assert "tapreport:" not in off.log
    assert "Unknown vLLM environment variable" not in on.log
    for rank in range(tp):
        assert on.log.count(f"tapreport: rank {rank} armed at level {level}, writing {tap}/tap-rank{rank}.jsonl") == 1

    result = report(tap)
    assert (result.code, result.faults) == (0, [])
    twin_rows = 2 * (len(SHORT) + TOKENS - 1) + (len(LONG) - 64 + TOKENS - 1)
    expected = {"pairs": twin_rows, "counters": ROWS, "nonfinite": ROWS - UNWRITTEN, "sampler": 8 * TOKENS}
    expected |= {"positions": ROWS, "fed": ROWS} | ({"ranks": ROWS} if tp == 2 else {})
    assert result.rows.items() >= expected.items()
    assert "checkpoints:" not in result.unchecked
    timelines = {line["req"].rpartition("-")[0]: [t["token"] for t in line["tokens"]] for line in result.json["tokens"]}
    assert timelines == on.tokens  # and so no warm-up request is there

    header = header_of(tap)
    layers = [f"L{n}.{part}" for n in range(4) for part in PARTS[level]]
    assert [c["name"] for c in header["checkpoints"]] == ["embed"] * (level == "deep") + layers + ["final", "logits"]
    assert (
        header["engine"]["model_class"] == {"llama": "TransformersForCausalLM", "mistral": "MistralForCausalLM"}[model]
    )


def test_bfloat16(record, tap, report):
    record("mistral", REQUESTS, "deep", engine=options(2) | {"dtype": "bfloat16"})
    assert (report(tap).code, report(tap).rows["sampler"]) == (0, 8 * TOKENS)


def test_pipeline_stages(record, tap, report):
    record("mistral", REQUESTS[:2], "deep", engine={"pipeline_parallel_size": 2})
    result = report(tap)
    assert (result.code, result.rows["pairs"], result.rows["sampler"]) == (0, 10, 2 * TOKENS)
    assert "checkpoints:" not in result.unchecked
