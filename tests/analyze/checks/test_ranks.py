import json

import pytest

from tests.toy import TWINS, Ask, edit_lines, record, scale


def test_shards_may_differ(tap, report):
    result = report(record(tap, ranks=3))
    assert (result.code, result.findings, result.rows["ranks"]) == (0, [], 29)


@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize(
    ("name", "kind"), [("L1.mlp.out", "rank_checkpoint"), ("tokens", "rank_fed"), ("slots0", "rank_slots")]
)
def test_the_majority_names_the_odd_rank(tap, report, odd, name, kind):
    result = report(record(tap, TWINS, scale(2, 3, "other", name, rank=odd), ranks=3))
    assert result.first("kind", "step", "rank", "req") == (kind, 3, odd, "other")


def test_two_ranks_are_both_named(tap, report):
    result = report(record(tap, TWINS, scale(2, 3, "other", "L1.mlp.in", rank=1), ranks=2))
    assert result.first("rank", "ranks", "checkpoint", "last_good") == (None, [0, 1], "L1.mlp.in", "L0.mlp.out")
    assert "rank 0 against rank 1, with no majority" in result.findings[0]["message"]


def test_rounding_between_ranks_is_a_note(tap, report):
    result = report(record(tap, TWINS, scale(1.00001, None, "other", "L1.mlp.in", rank=1), ranks=2))
    assert (result.code, result.kinds) == (0, ["rank_checkpoint"])


def test_ranks_that_sample_different_tokens(tap, report):
    result = report(record(tap, [Ask("solo")], scale(0, 3, "solo", "picks", rank=1), ranks=3))
    assert [(f["kind"], f["step"], f["rank"]) for f in result.findings[:3]] == [
        ("sampler", 3, 1),
        ("rank_sampled", 3, 1),
        ("rank_fed", 4, 1),
    ]


def test_ranks_with_different_batches(tap, report):
    record(tap, ranks=3)
    edit_lines(tap / "tap-rank1.jsonl", lambda lines: [*lines[:4], lines[4].replace(b"other", b"stray"), *lines[5:]])
    assert report(tap).first("kind", "step", "rank") == ("rank_rows", 4, 1)


def test_a_missing_rank(tap, report):
    (record(tap, ranks=3) / "tap-rank1.jsonl").unlink()
    assert (report(tap).code, *report(tap).first("kind", "rank")) == (3, "missing_rank", 1)


def test_a_missing_step(tap, report):
    edit_lines(record(tap, ranks=2) / "tap-rank1.jsonl", lambda lines: lines[:3] + lines[5:])
    assert report(tap).first("kind", "step", "rank", "evidence") == ("missing_steps", 3, 1, {"last_step": 4})
    assert [report(tap, "--steps", steps).code for steps in ("1-", "-2", "-3", "4", "5-")] == [3, 0, 3, 3, 0]


def test_a_fault_outranks_missing_evidence(tap, report):
    (record(tap, TWINS, scale(3, 4, "two", "L1.kv"), ranks=2) / "tap-rank0.jsonl").unlink()
    assert (report(tap).code, report(tap).kinds) == (1, ["pair_split", "missing_rank"])


def test_a_ragged_end_is_not_missing_evidence(tap, report):
    edit_lines(record(tap, ranks=2) / "tap-rank1.jsonl", lambda lines: [*lines[:-2], lines[-2][:90]])
    assert (report(tap).code, report(tap).kinds) == (0, ["unfinished_line", "ragged_end"])


def test_a_rank_that_stopped_long_ago_is(tap, report):
    def one_step_a_second(lines):
        steps = [json.loads(line) for line in lines[1:]]
        return [lines[0], *(json.dumps(step | {"time": step["step"]}).encode() + b"\n" for step in steps)]

    edit_lines(record(tap, ranks=2) / "tap-rank0.jsonl", one_step_a_second)
    edit_lines(tap / "tap-rank1.jsonl", lambda lines: lines[:3])
    assert (report(tap).code, report(tap).kinds) == (3, ["missing_steps"])
    assert report(tap, "--steps", "7-").code == 3
