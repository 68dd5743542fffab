"""What the tap does on the engine's thread, seen at torch's dispatcher on real vLLM."""

import json

import pytest

from fixtures.engines import Request

pytestmark = pytest.mark.vllm

METER = "from fixtures.meter import Meter; meter = Meter(count_ops=True)"
READ = "import json; print('meter:', json.dumps([meter.ops, sorted(meter.waits)]), flush=True); meter.reset()"
DRAFTS = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def metered(record, model, requests, level, steps, **options):
    """What was counted between each of `steps` and the next."""
    between = {0: "meter.reset()"} | dict.fromkeys(steps, READ)
    log = record(model, requests, level, setup=METER, between=between, **options).log
    return [json.loads(line.partition("meter:")[2]) for line in log.splitlines() if "meter:" in line]


def test_light_adds_few_ops_whatever_the_depth(record):
    """A step audits all rows of the shallow model, and only some of the deep one's."""
    requests = [Request(str(n), [n + 1, *range(31)], {"max_tokens": 8}) for n in range(4)]
    options = {"engine": {"async_scheduling": False}, "env": {"VLLM_TAP_AUDIT_MB": "0.5"}}
    shallow, deep = (
        metered(record, "mistral", requests, "light", range(3, 7), config={"num_hidden_layers": layers}, **options)[1:]
        for layers in (4, 32)
    )
    assert shallow == deep
    assert [ops["fingerprint_cache"] for ops, _ in deep] == [1, 1, 1]
    assert max(sum(ops.values()) for ops, _ in deep) <= 40


@pytest.mark.parametrize(
    ("model", "engine"), [("gemma", {}), ("gdn", {"enable_prefix_caching": True, "speculative_config": DRAFTS})]
)
def test_nothing_on_a_step_s_path_waits_for_the_device(record, tap, report, model, engine):
    requests = [Request(name, [5, 6] * 20, {"max_tokens": n}) for name, n in (("a", 6), ("b", 3), ("tapdump", 3))]
    ((ops, waits),) = metered(record, model, requests, "deep", [9], engine=engine)
    assert waits == []
    assert ops.keys() >= {"fingerprint_tensor", "fingerprint_cache", "hash_cache", "top_logits"}
    assert report(tap).code == 0


def test_the_meter_sees_a_wait(record):
    wait = "from tapreport.tap.recorder import Recorder\n"
    wait += "Recorder.record_processed_logits = lambda _, x: (x.tolist(), x[x > 0])"
    result = record(
        "mistral",
        [Request("a", [1], {"max_tokens": 1})],
        setup=f"{METER}; {wait}",
        between={0: "meter.reset()", 2: READ},
    )
    assert '"aten.index.Tensor", "tolist"]' in result.log
