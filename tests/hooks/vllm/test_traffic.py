"""Random healthy traffic on a randomly set up engine raises no alarm. GALLERY_SEED draws other runs."""

import os
import random

import pytest

from fixtures.engines import Request

pytestmark = pytest.mark.vllm

DRAFTS = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
PARAMS = [
    {},
    {},
    {"n": 2, "temperature": 1.0, "seed": 1},
    {"temperature": 0.7, "top_k": 5},
    {"repetition_penalty": 1.3},
    {"prompt_logprobs": 1},
    {"min_tokens": 1, "stop_token_ids": list(range(60))},
]
PAGES = {"llama": 8, "gemma": 14, "moe": 8, "gdn": 14}  # few enough to be reused, and to preempt


def traffic(rng):
    """Prompts that repeat, share prefixes and arrive at any time. Some are aborted."""
    stems = [rng.choices(range(6), k=50) for _ in range(2)]
    for i in range(9):
        prompt, after = rng.choice(stems)[: rng.choice([1, 15, 16, 17, 32, 33, 50])], rng.randrange(8)
        params = {"max_tokens": rng.randint(1, 8), "logprobs": None} | rng.choice(PARAMS)
        abort = after + rng.randrange(1, 4) if rng.random() < 0.2 else None
        yield Request(f"r{i}", prompt, params, after, rng.choice([None, None, None, "salt"]), abort)


@pytest.mark.parametrize("model", PAGES)
def test_healthy_traffic_is_clean(record, tap, report, model):
    rng = random.Random(model + os.getenv("GALLERY_SEED", "0"))
    engine = {
        "block_size": 16,
        "max_model_len": 64,
        "num_gpu_blocks_override": PAGES[model],
        "max_num_batched_tokens": rng.choice([32, 48, 128]),
        # vLLM refuses Gemma 2 in float16.
        "dtype": rng.choice(["float32", "bfloat16" if model == "gemma" else "float16", "bfloat16"]),
        "enable_prefix_caching": rng.random() < 0.7,
        "async_scheduling": rng.random() < 0.7,
        "speculative_config": rng.choice([None, DRAFTS]),
    }
    record(model, list(traffic(rng)), rng.choice(["light", "light", "ops", "deep"]), engine=engine)
    result = report(tap)
    assert (result.code, result.faults) == (0, []), engine
    assert result.rows["counters"] == result.rows["positions"] >= result.rows["pairs"] > 0
    assert result.rows.keys() >= {"fed", "cache", "slots", "nonfinite", "frozen", "sampler"}
