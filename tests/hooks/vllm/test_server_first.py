"""Whatever befalls the tap, real vLLM serves the same tokens, and the report counts what was lost."""

import json
from functools import cache

import pytest

from fixtures.engines import Request
from tests.writers import wait_for_writers

pytestmark = pytest.mark.vllm

STEPS = 16
REQUESTS = [Request(name, [5, 9, 200], {"max_tokens": STEPS}) for name in ("a", "b")]
IN_ORDER = {"async_scheduling": False}
TOOLS = """
import os, pathlib, resource, shutil, signal
from unittest.mock import patch
from tapreport.tap.recorder import Recorder

tap = pathlib.Path(os.environ["VLLM_TAP_DIR"])
recorders, arm = [], Recorder.arm
Recorder.arm = lambda recorder, *args: recorders.append(recorder) or arm(recorder, *args)

def drain():
    recorders[0].drain()

def writer():
    return recorders[0]._sender.link.process

def leave_room(size):
    # The kernel cuts short a record that would make the file grow by more.
    drain()
    limit = -1 if size is None else (tap / "tap-rank0.jsonl").stat().st_size + size
    resource.prlimit(writer().pid, resource.RLIMIT_FSIZE, (limit, -1))
"""


@cache
def untapped(engines):
    return engines.run("mistral", REQUESTS, engine=IN_ORDER)


@pytest.fixture
def serve(engines, record, tap, report):
    def run(between, setup="", level="light"):
        served = record("mistral", REQUESTS, level, engine=IN_ORDER, setup=TOOLS + setup, between=between)
        assert (served.tokens, served.logprobs) == (untapped(engines).tokens, untapped(engines).logprobs)
        result = report(tap)
        assert (result.code, result.faults, "skipped_lines" in result.kinds) == (3, [], False)
        return result

    return run


def lost(result, cause):
    losses = [f for f in result.findings if f["kind"] == "recorder_error" and cause in f["message"]]
    return sum(loss["evidence"]["count"] for loss in losses if "whole step" in loss["title"])


def test_a_disk_that_is_full_for_a_while(serve):
    result = serve({4: "leave_room(0)", 9: "leave_room(None)"})
    assert (lost(result, "File too large"), result.json["steps"]["count"]) == (5, STEPS - 5)
    assert "unusable_file" not in result.kinds


def test_a_disk_that_stays_full(serve):
    result = serve({4: "leave_room(500)"})  # for little more than one note
    assert (lost(result, "File too large"), result.json["steps"]["count"]) == (STEPS - 4, 4)


def test_a_disk_without_room_for_a_note(serve):
    result = serve({4: "leave_room(0)"})
    assert (result.kinds, result.json["steps"]["count"]) == (["unusable_file"], 4)
    assert "could not write to its disk" in result.out


def test_a_deleted_folder(serve, tap, report):
    result = serve({6: "drain(); shutil.rmtree(tap)"})
    assert result.first("kind", "step", "evidence") == ("missing_steps", 1, {"last_step": 6})
    assert (report(tap, "--steps", "7-").code, result.rows["pairs"]) == (0, STEPS - 6)
    assert tap.stat().st_mode & 0o777 == 0o700


def test_a_stalled_writer_loses_steps_and_no_twin(serve):
    stall = """
drain()
writer().send_signal(signal.SIGSTOP)
ring, send = recorders[0]._buffer.numbers, recorders[0]._buffer.numbers.send
ring.send = lambda *part, spare=0: send(*part) if part else None  # filling it would take hours
"""
    result = serve({4: stall, 9: "writer().send_signal(signal.SIGCONT); ring.send = send; drain()"})
    assert (lost(result, "the ring was full"), result.json["steps"]["count"]) == (5, STEPS - 5)
    assert result.rows["pairs"] == STEPS - 5 + 2  # and the prompt's other rows


def test_a_writer_that_is_killed_is_replaced(serve):
    result = serve({4: "drain(); writer().kill(); writer().wait()"})
    assert result.json["steps"]["count"] + lost(result, "the writer's process died") == STEPS
    assert (result.json["steps"]["last"], result.json["other_runs"]) == (STEPS, [])


def test_a_hook_that_throws(serve):
    method = "tapreport.tap.recorder.Recorder.record_batch"
    start = f"bug = patch({method!r}, side_effect=ZeroDivisionError('planted')); bug.start()"
    result = serve({4: start, 7: "bug.stop()"}, level="deep")
    assert (lost(result, "ZeroDivisionError: planted"), result.json["steps"]["count"]) == (3, STEPS - 3)


def test_kill_9_and_a_restart_into_the_same_folder(engines, record, tap, report):
    kill = {7: "import os; os.kill(os.getpid(), 9)"}
    assert "died" in record("mistral", REQUESTS, engine=IN_ORDER, between=kill, check=False).error
    wait_for_writers(tap)
    killed, before = report(tap), (tap / "tap-rank0.jsonl").read_bytes()
    assert (killed.code, killed.kinds, killed.json["steps"]["count"], killed.rows["pairs"]) == (3, ["abrupt_end"], 7, 9)

    assert record("mistral", REQUESTS, engine=IN_ORDER).tokens == untapped(engines).tokens
    assert (tap / "tap-rank0.jsonl").read_bytes() == before
    assert (report(tap).code, report(tap).json["steps"]["count"]) == (0, STEPS)
    assert report(tap, "--run", killed.json["run"]["id"]).rows == killed.rows


def test_two_servers_given_one_folder(engines, record, tap, report):
    second = """
from vllm import LLM, SamplingParams
sizes = {"max_model_len": 128, "max_num_seqs": 8, "num_gpu_blocks_override": 64, "async_scheduling": False}
other = LLM(llm.model_config.model, skip_tokenizer_init=True, enforce_eager=True, dtype="float32", **sizes).llm_engine
other.add_request("c", {"prompt_token_ids": [5, 9, 200]}, SamplingParams(temperature=0, max_tokens=6, detokenize=False))
"""
    between = {2: second} | dict.fromkeys(range(3, 9), "other.step()") | {STEPS: "other.engine_core.shutdown()"}
    tokens = record("mistral", REQUESTS, engine=IN_ORDER, between=between).tokens
    assert tokens == untapped(engines).tokens
    later = report(tap)
    earlier = report(tap, "--run", later.json["other_runs"][0]["id"])
    assert [(run.code, run.json["steps"]["count"]) for run in (earlier, later)] == [(0, STEPS), (0, 6)]
    assert [token["token"] for token in later.json["tokens"][0]["tokens"]] == tokens["a"][:6]
    assert all(json.loads(line) for path in tap.glob("*.jsonl") for line in path.read_text().splitlines())
