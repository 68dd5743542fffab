"""Pipeline stages, data-parallel replicas, speculation, Ray's variables and ranks from several hosts."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures import faults, server
from fixtures.engines import Request
from fixtures.faults import Fault
from tapreport.tap.settings import VARIABLES

pytestmark = pytest.mark.vllm

PROMPT = [5, 9, 200, 17, 33]


def test_two_stages_of_two_ranks_copied_from_two_hosts(record, tap, tmp_path, report):
    requests = [Request(name, PROMPT, {"max_tokens": 6}) for name in ("twin-a", "twin-b")]
    requests += [Request(name, [i, 2, 3], {"max_tokens": 6}) for i, name in enumerate(["stale", "flipped"])]
    planted = [Fault("stale_token", "stale"), Fault("bit_flip", "flipped", 4, rank=3, layer=3, pos=1)]
    record("mistral", requests, engine={"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, faults=planted)
    for rank in range(4):
        (host := tmp_path / "hosts" / f"host{rank // 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(tap / f"tap-rank{rank}.jsonl", host)

    hosts = tmp_path / "hosts"
    assert report(hosts).findings == report(tap).findings
    assert report(hosts, "--req", "stale").first("kind", "pos") == ("wrong_token_fed", 3)
    assert report(hosts, "--req", "flipped").first("kind", "rank", "layer", "pos") == ("kv_changed", 3, 3, 1)
    healthy = report(hosts, "--req", "twin-b")
    assert (healthy.code, *map(healthy.rows.get, ("pairs", "positions", "fed", "ranks"))) == (0, 10, 10, 10, 10)
    assert "missing_rank" in report(hosts / "host0").kinds


@pytest.mark.parametrize("stages", [1, 2])
def test_faults_among_drafts(record, tap, report, stages):
    drafts = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    names = ["fine", "stale", "flipped"]
    requests = [Request(name, [i, 6, 7] * 6, {"max_tokens": 16, "logprobs": None}) for i, name in enumerate(names)]
    planted = [Fault("stale_token", "stale"), Fault("bit_flip", "flipped", 8, layer=2, pos=18)]
    record("mistral", requests, engine={"speculative_config": drafts, "pipeline_parallel_size": stages}, faults=planted)
    assert report(tap, "--req", "stale").first("kind", "pos") == ("wrong_token_fed", 18)
    assert report(tap, "--req", "flipped").first("kind", "layer", "pos") == ("kv_changed", 2, 18)
    fine = report(tap, "--req", "fine")
    assert (fine.code, fine.rows["positions"]) == (0, fine.rows["counters"])
    assert fine.rows["positions"] > fine.rows["fed"] >= 18 + 15


def test_a_draft_model_is_left_out_and_its_target_is_checked(record, tap, tmp_path, report):
    """The model drafts for itself, so both have layers of the same numbers and classes."""
    from fixtures import models

    drafts = {"method": "draft_model", "model": models.save("mistral", tmp_path)["model"], "num_speculative_tokens": 2}
    requests = [Request(name, PROMPT, {"max_tokens": 9, "logprobs": None}) for name in ("twin-a", "twin-b", "flipped")]
    planted = [Fault("bit_flip", "flipped", 3, layer=2, pos=1)]
    record("mistral", requests, "deep", engine={"speculative_config": drafts}, faults=planted)
    assert report(tap, "--req", "flipped").first("kind", "layer", "pos") == ("kv_changed", 2, 1)
    healthy = report(tap, "--steps", "1-2")
    assert (healthy.code, healthy.rows["positions"], "checkpoints:" in healthy.unchecked) == (0, 3 * (5 + 3), False)


@pytest.mark.parametrize("model", ["mistral", "moe"])
def test_replicas_with_different_batches(tmp_path, report, model):
    """Dense replicas all believe that they are the first. An idle MoE replica runs dummy steps."""
    from fixtures import models

    def complete(replica, name, prompt):
        body = {"prompt": prompt, "max_tokens": 5, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        headers = {"X-data-parallel-rank": str(replica), "X-Request-Id": name}
        return server.call(port, "/v1/completions", body, headers)["choices"][0]["token_ids"]

    flags = [*server.flags_for(models.save(model, tmp_path)), "--enforce-eager", "--api-server-count=1"]
    flags += ["--data-parallel-size=2", "--data-parallel-address=127.0.0.1"]
    env = {"VLLM_TAP": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"} | faults.environment([Fault("no_slot", "victim")])
    with server.serve(tmp_path, flags, env) as port, ThreadPoolExecutor(3) as pool:
        alone = complete(0, "twin-a", PROMPT)
        crowded, *_ = pool.map(complete, [1, 1, 0], ["twin-b", "x", "y"], [PROMPT, [1] * 40, [2, 3]])
        assert crowded == alone
        time.sleep(1)
        healthy = report(tmp_path / "vllm-tap")
        complete(1, "victim", [7, 8])

    assert (healthy.code, healthy.json["run"]["ranks"]) == (0, [0, 1]), healthy.findings
    rows = 2 * len(PROMPT) + 40 + 2 + 4 * 4
    assert [healthy.rows[name] for name in ("pairs", "positions", "fed", "slots")] == [9, rows, rows, rows]
    assert report(tmp_path / "vllm-tap").first("kind", "rank", "pos") == ("bad_slot", 1, 2)


def test_vllm_copies_our_variables_to_ray_workers(record):
    show = "import json; from vllm.ray.ray_env import get_env_vars_to_copy as f; print('copied:', json.dumps([*f()]))"
    env = dict.fromkeys(set(VARIABLES) - {"VLLM_TAP", "VLLM_TAP_DIR"}, "")
    log = record("mistral", [], env=env, between={0: show}).log
    assert set(json.loads(log.split("copied: ")[1].splitlines()[0])) >= set(VARIABLES)
