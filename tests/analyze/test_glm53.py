import json

import pytest

from tests.glm53 import healthy, write


def test_a_healthy_tap(tap, cli, report):
    result = report(write(tap))
    assert (result.code, result.findings) == (0, [])
    assert result.rows == {"pairs": 6, "events": 18, "sampler": 18, "ranks": 18}
    assert "cmpl-c  1:21>102 2:22>103" in cli(tap).out
    assert 'rank 3: {"header": true' in cli(tap).out
    assert cli(tap, "--all-pairs", "--steps", "2-4").out.count("cmpl-a / cmpl-b: identical") == 3


PLAN = {"cp": "L1.mla.planned", "req": "cmpl-c", "valid": 25, "pos": 24}


@pytest.mark.parametrize(
    ("path", "value", "kind", "layer", "code"),
    [
        (("host_dev_mismatch",), ["cmpl-c"], "host_dev_mismatch", None, 1),
        (("plan_mismatch",), [PLAN | {"planned": 24}], "plan_mismatch", 1, 1),
        (("plan_mismatch",), [PLAN | {"planned": 27}], "plan_mismatch", 1, 0),
        (("state_changed",), [{"cp": "L0.kda.rec_before", "req": "cmpl-c", "state": 3}], "state_changed", 0, 1),
        (("kv_changed",), [{"layer": 1, "req": "cmpl-c", "slot": 7, "pos": 3}], "kv_changed", 1, 1),
        (("kv_changed",), [{"layer": "L0", "req": "cmpl-c", "slot": 7, "pos": 3}], "kv_changed", 0, 1),
        (("sample", 2, "argmax"), 7, "sampler", None, 0),
        (("sample", 2, "gap"), float("nan"), "nonfinite", None, 1),
        (("fed", "cmpl-c"), [7], "rank_fed", None, 1),
        (("sampled0", "cmpl-c"), 7, "rank_sampled", None, 1),
        (("nc_after", "cmpl-c"), 7, "rank_rows", None, 1),
        (("rows", 2, "tok"), 7, "rank_rows", None, 1),
        (("ints", "L1.mla.slot@1", 2), 7, "rank_slots", 1, 1),
        (("cps", "L1.moe_experts.in0", 2), 7, "rank_checkpoint", 1, 1),
        (("cps", "L1.mlp.out0#1", 2), 7, "rank_checkpoint", 1, 1),
    ],
)
@pytest.mark.parametrize("rank", [0, 2])
def test_each_kind_of_event_and_disagreement(tap, cli, report, path, value, kind, layer, code, rank):
    result = report(write(tap, path, value, on=(rank,)))
    assert (result.code, result.kinds) == (code, [kind])
    assert result.first("step", "rank", "req", "layer") == (4, rank, "cmpl-c", layer)
    assert result.findings[0]["title"] in cli(tap).out
    assert report(tap, "--req", "cmpl-a").findings == report(tap, "--steps", "5-").findings == []


def test_a_split_that_only_one_rank_saw(tap, report):
    split = {"a": "cmpl-a", "b": "cmpl-b", "pos": 24, "first_diff": "L0.mlp.out0", "ndiff": 1, "ncp": 8}
    result = report(write(tap, ("pairs", 0), split | {"diffs": ["L0.mlp.out0"], "first_diff_nbytes_ne": 31}))
    assert result.first("kind", "step", "rank", "layer", "last_good") == ("pair_split", 4, 2, 0, "L0.mlp.in0")
    assert "31 bytes" in result.findings[0]["message"]


def test_a_recorder_error_is_missing_evidence(tap, report):
    result = report(write(tap, ("err",), ["hook failed"]))
    assert (result.code, "hook failed" in result.findings[0]["message"]) == (3, True)


def test_an_appended_restart_keeps_the_first_run(tap, cli, report):
    write(tap, ("fed", "cmpl-c"), 7)
    with (tap / "tap-rank1.jsonl").open("a") as file:
        file.write('{"step": 7, "rank": 1, "ro')  # the crash
    write(tap, later=500)
    assert (report(tap).code, report(tap).json["run"]["id"], report(tap).rows["ranks"]) == (0, "2", 18)
    assert "--run 1" in cli(tap).out
    assert report(tap, "--run", "1").kinds == ["rank_fed", "unfinished_line"]


def test_a_rank_that_missed_a_run_is_not_mixed_into_it(tap, report):
    write(tap, ranks=(0, 1, 2))
    write(tap, later=500, ranks=(0, 1, 3))
    assert [report(tap, "--run", run).first("kind", "rank") for run in "12"] == [("missing_rank", r) for r in (3, 2)]


def test_rank_minus_one(tap, report):
    result = report(write(tap, ranks=(-1,)))
    assert (result.code, result.json["run"]["ranks"], "one rank file" in result.unchecked) == (0, [-1], True)


def test_a_file_without_a_header(tap, report):
    tap.mkdir()
    (tap / "tap-rank0.jsonl").write_text(json.dumps(healthy(1, 0)) + "\n")
    assert report(tap).rows["events"] == 3
