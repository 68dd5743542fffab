"""Stored taps of SmolLM2 and of Granite, an MoE, in bfloat16, with faults that pass for rounding in any one row."""

import shutil

import pytest

from tests.released import FIXTURES

TAPS = FIXTURES / "taps" / "pretrained"


@pytest.mark.parametrize("name", ["smollm", "granite"])
def test_healthy_runs_are_clean(report, name):
    result = report(TAPS / name)
    assert (result.code, result.rows["pairs"] > 0) == (0, True)
    assert ("passes for a flipped route" in result.unchecked) == (name == "granite")


def test_decode_rows_that_are_half_way_from_their_prefill(report):
    result = report(TAPS / "smollm-decode")
    assert (result.code, *result.first("kind", "checkpoint")) == (1, "pair_split", "L12.mlp.out")


@pytest.mark.parametrize("command", [[], ["diff", TAPS / "granite"]], ids=["twins", "diff"])
def test_an_moe_layer_times_ten(report, command):
    result = report(*command, TAPS / "granite-garbled", "--req", "a-again")
    assert (result.code, *result.first("last_good", "checkpoint")) == (1, "L12.kv", "L13.kv")
    assert result.findings[0]["req"].startswith("a-again")


@pytest.mark.parametrize("command", [[], ["diff", TAPS / "smollm"], ["reference"]], ids=str)
def test_a_request_that_is_not_there(cli, command):
    result = cli(*command, TAPS / "smollm", "--req", "nobody")
    assert (result.code, "nobody" in result.err, "nearest" in result.err) == (2, True, True)


def test_prompts_without_a_partner(cli):
    said = "1 of the bad run's 2 prompts and 3 of the good run's 4 prompts had no partner"
    assert said in " ".join(cli("diff", TAPS / "smollm", TAPS / "smollm-subset").out.split())


def test_a_wrong_rope_base(report):
    first = report("diff", TAPS / "smollm", TAPS / "smollm-rope").faults[0]
    assert (first["checkpoint"], first["evidence"]["pattern"]["name"]) == ("L0.kv", "rotated")


@pytest.mark.parametrize(("flags", "code"), [([], 3), (["--max-logprob-diff", 2], 0), (["--max-logprob-diff", 0.1], 1)])
def test_an_fp8_cache_is_judged_by_the_users_limit(report, flags, code):
    assert report("diff", TAPS / "smollm", TAPS / "smollm-fp8kv", *flags).code == code


def test_an_old_tap_does_not_say_that_its_budget_removed_steps(report):
    result = report(TAPS / "wrapped")
    assert (result.code, "missing_steps" in result.kinds) == (3, True)


def test_a_request_is_found_in_any_subfolder(report, tmp_path):
    for pod in ("granite-garbled", "smollm-decode", "smollm-subset"):
        shutil.copytree(TAPS / pod, tmp_path / pod)
    assert report(tmp_path, "--req", "a-again").first("checkpoint") == ("L13.kv",)
    assert sorted(report(tmp_path, "--run", "all").json["verdicts"].values()) == ["clean", "fault", "fault"]
