"""The level `guard` on real vLLM: the gallery's faults, their alerts, ranks, crashes and `tapreport set`."""

import re
from dataclasses import replace

import pytest

from fixtures import gallery
from fixtures.engines import Request
from fixtures.faults import Fault
from tests.writers import wait_for_writers

pytestmark = pytest.mark.vllm

IN_ORDER = {"async_scheduling": False}
TP = {"tensor_parallel_size": 2}
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "max_tokens": 10}
# The others need a checkpoint inside the layer, which only `deep` has.
AT_LIGHT = [name for name in gallery.NAMES if gallery.draw(name).level == "light"]


def alerts(served):
    return re.findall(
        r"^tapreport: FAULT (\w+) step (\d+) rank (\d+) req (\S+?)(?: at (\S+))?; run: ", served.log, re.M
    )


@pytest.mark.parametrize("name", AT_LIGHT)
def test_the_gallerys_faults_are_found_with_their_layer_and_raise_an_alert(engines, tap, report, name):
    case = replace(gallery.draw(name, 1), level="guard")
    served = case.record(engines, tap)
    assert served.error is None, served.log[-6000:]
    result = report(tap)
    assert (result.code, case.misses(result.findings[0])) == (1, {}), result.findings[0]["message"]
    assert case.expected["kind"] in [kind for kind, *_ in alerts(served)]

    for path in tap.glob("*.step*.jsonl"):  # the journal alone still has the fault
        path.unlink()
    first = report(tap).findings[0]
    assert (first["kind"], first["layer"]) == (result.findings[0]["kind"], result.findings[0]["layer"])


@pytest.mark.parametrize(
    "engine",
    [
        {"long_prefill_token_threshold": 16},
        TP,
        {"pipeline_parallel_size": 2},
        {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 3}},
    ],
    ids=["chunks", "tp", "pp", "drafts"],
)
def test_the_journal_has_what_a_healthy_server_served(record, tap, report, engine):
    shared = [7, 8, 9] * 24
    requests = [Request(f"r{n}", [*shared, n], SAMPLED if n % 2 else {}, after=2 * n) for n in range(4)]
    served = record("mistral", [*requests, replace(requests[0], id="twin")], "guard", engine=engine)
    result = report(tap)
    assert (result.code, result.findings, alerts(served)) == (0, [], [])
    assert {"cache", "slots", "prefix", "nonfinite", "frozen", "sampler", "logprobs"} <= result.rows.keys()
    assert ("ranks" in result.rows) == (engine is TP)
    for request in requests:
        (timeline,) = (each for each in result.json["tokens"] if each["req"].startswith(request.id))
        tokens = timeline["tokens"][: len(served.tokens[request.id])]
        assert (timeline["prompt"], [each["token"] for each in tokens]) == (request.prompt, served.tokens[request.id])
        returned = [own[str(each["token"])] for each, own in zip(tokens, served.logprobs[request.id], strict=True)]
        assert [each["logprob"] for each in tokens] == pytest.approx(returned, abs=1e-4)
    assert not list(tap.glob("*.step*.jsonl"))


def test_a_rank_that_computes_something_else_is_found_by_its_digest(record, tap, report):
    requests = [Request(name, [5 + n, 9, 200]) for n, name in enumerate(("first", "victim", "third"))]
    fault = Fault("scale", "victim", 4, layer=1, module="mlp", factor=2, rank=1)
    record("mistral", requests, "guard", engine=TP, faults=[fault])
    result = report(tap)
    assert (result.code, *result.first("kind", "step", "ranks")) == (1, "rank_checkpoint", 4, [0, 1])
    assert all(each["req"].startswith("victim") for each in result.faults)


@pytest.mark.parametrize(
    ("method", "how", "level"),
    [
        ("forward", "raise RuntimeError('illegal memory access')", "light"),
        ("compute_logits", "raise RuntimeError('illegal memory access')", "light"),
        ("forward", "os.killpg(0, 9)", "guard"),
        ("compute_logits", "ctypes.string_at(0)", "guard"),
    ],
)
def test_a_crash_leaves_the_batch_that_was_in_flight(record, tap, report, method, how, level):
    requests = [Request("bystander", [5, 9, 200]), Request("culprit", [111, 112, 113, 114], after=4)]
    plant = f"""
import ctypes, os
def crash(*args, **kwargs):
    {how}
llm.llm_engine.model_executor.driver_worker.model_runner.model.{method} = crash
"""
    assert record("mistral", requests, level, engine=IN_ORDER, between={4: plant}, check=False).error
    wait_for_writers(tap)
    result = report(tap)
    assert (result.code, result.kinds, result.json["steps"]["last"]) == (3, ["abrupt_end"], 4)
    evidence = result.findings[0]["evidence"]
    assert [req.split("-")[0] for req in (*evidence["reqs"], *evidence["admitted"])] == ["bystander", *["culprit"] * 2]
    assert (result.findings[0]["step"], bool(evidence["error"])) == (5, "raise" in how)
    assert "fingerprints" not in result.unchecked  # they were waiting in memory
    culprit = report(tap, "--req", "culprit")
    assert (culprit.code, culprit.json["tokens"][0]["prompt"]) == (3, [111, 112, 113, 114])


def test_the_steps_that_were_queued_behind_a_crash_blame_nobody(record, tap, report):
    plant = """
model = llm.llm_engine.model_executor.driver_worker.model_runner.model
def crash(*args, **kwargs):
    del model.compute_logits
    raise RuntimeError("out of memory")
model.compute_logits = crash
"""
    requests = [Request("bystander", [5, 9, 200]), Request("culprit", [111, 112, 113, 114], after=4)]
    assert record("mistral", requests, engine={"async_scheduling": True}, between={4: plant}, check=False).error
    assert (report(tap).code, report(tap).kinds) == (3, ["abrupt_end"])


def test_set_changes_a_running_server_with_no_alarm(record, tap, report):
    def change(*flags):
        command = ["-m", "tapreport.analyze", "set", str(tap), *flags]
        return (
            f"import subprocess, sys, time; subprocess.run([sys.executable, *{command}], check=True); time.sleep(0.3)"
        )

    between = {4: change("--level", "light"), 8: change("--level", "off"), 12: change("--level", "guard")}
    between |= {16: change("--flush", "--req", "late"), 20: change("--level", "light", "--vectors", "21-21")}
    requests = [Request(name, [5, 9, 200], {"max_tokens": 24}) for name in ("a", "b")]
    requests += [Request("secret", [77], {"max_tokens": 2}, after=8), Request("late", [8, 9], after=11)]
    record("mistral", requests, "guard", engine=TP | IN_ORDER, between=between)
    result = report(tap)
    assert (result.code, result.findings, result.json["steps"]["count"]) == (0, [], 20)
    assert "--level off` left out steps 9-12" in result.unchecked
    assert not any(b"secret" in path.read_bytes() for path in tap.iterdir())
    assert [path.name for path in sorted(tap.glob("*.pt"))] == [f"vec-rank{rank}-step21.pt" for rank in (0, 1)]
    assert result.rows["pairs"] >= 4
    assert report(tap, "--req", "late").code == 3  # its first step went unrecorded
