"""Which steps and runs a verdict is about, on real vLLM."""

import pytest

from fixtures.engines import Request
from fixtures.faults import Fault
from tests.hooks.vllm.scripts import faults_of, ids

pytestmark = pytest.mark.vllm


def test_a_tap_whose_budget_removed_its_oldest_steps(record, tap, report):
    asked = [Request(f"r{n:02}", ids(n, 20), {"max_tokens": 6, "logprobs": None}, after=3 * n) for n in range(16)]
    record("mistral", asked, "deep", {"VLLM_TAP_MAX_MB": "0.15", "VLLM_TAP_VECTORS": "off"})
    result = report(tap)
    assert (result.code, result.json["steps"]["first"] > 1) == (0, True)
    assert "VLLM_TAP_MAX_MB removed steps 1" in result.unchecked
    assert [report(tap, "--req", name).code for name in ("r15", "r00")] == [0, 2]

    sorted(tap.glob("*.jsonl"))[-2].unlink()  # which is not the budget's doing
    assert report(tap).code == 3


def test_a_request_in_the_older_of_two_pods(record, tap, report):
    for pod, name in (("b", "victim"), ("a", "healthy")):
        env, faults = {"VLLM_TAP_DIR": str(tap / pod)}, [Fault("scale", "victim", layer=1, factor=float("nan"))]
        record("mistral", [Request(name, ids(1, 8), {"max_tokens": 4})], env=env, faults=faults)
    assert faults_of(report(tap, "--req", "victim")) == {("victim", "nonfinite")}
    assert report(tap, "--req", "healthy").code == 0
