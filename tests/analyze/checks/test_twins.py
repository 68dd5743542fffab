import shlex

import pytest
import torch

from tests.toy import NAMES, TWINS, Ask, Toy, record, scale

WHERE = ("kind", "severity", "step", "req", "checkpoint", "last_good")
APART = (Ask("one", steps=5), Ask("two", start=20, steps=5), Ask("filler", (9,), steps=30))
IN_TURN = APART[:2]  # on an idle server, so the second starts in step 6
BF16 = {"dtype": "bfloat16"}


@pytest.mark.parametrize("place", range(len(NAMES)))
@pytest.mark.parametrize("victim", ["one", "two"])
def test_a_split_at_any_checkpoint(tap, report, place, victim):
    result = report(record(tap, TWINS, scale(3, 4, victim, NAMES[place])))
    assert result.code == 1
    assert result.first(*WHERE) == ("pair_split", "fault", 4, victim, NAMES[place], NAMES[place - 1] if place else None)
    assert result.first("pos", "layer") == (5, place // 3)
    assert result.findings[0]["evidence"]["distance"] == pytest.approx(2, rel=0.5)
    assert len(result.findings) == 1


def test_twins_that_never_share_a_batch(tap, report):
    result = report(record(tap, APART, scale(3, 22, "two", "L1.mlp.out")))
    assert result.first(*WHERE, "other_req") == ("pair_split", "fault", 22, "two", "L1.mlp.out", "L1.mlp.in", "one")


def test_the_earlier_twin_can_be_the_wrong_one(tap, report):
    assert report(record(tap, APART, scale(3, 3, "one", "L1.mlp.out"))).first("step", "req") == (3, "one")


def test_each_later_twin_is_judged_on_its_own(tap, report):
    asks = [Ask(name, start=10 * i + 1, steps=3) for i, name in enumerate("abc")]
    result = report(record(tap, asks, scale(-1, 5, "b", "L0.kv"), scale(-1, 9, "c", "L2.kv")))
    assert [(finding["req"], finding["layer"]) for finding in result.findings] == [("b", 0), ("c", 2)]


def test_rows_from_different_weights_are_not_twins(tap, report):
    def update_weights(step, *_):
        if step == 10:
            toy.recorder.count_weight_update()

    toy = Toy(tap, tampers=[update_weights, scale(3, None, "two", "L1.kv")])
    toy.run(APART)
    assert (report(tap).code, "pairs" in report(tap).rows) == (0, False)


def test_three_twins_outvote_the_odd_one(tap, report):
    result = report(record(tap, [Ask("a"), Ask("b"), Ask("c")], scale(-1, 3, "a", "L0.mlp.in")))
    assert [(finding["req"], finding["step"]) for finding in result.findings] == [("a", 3)]


@pytest.mark.parametrize("victim", "abc")
def test_twins_that_round_differently_still_outvote(tap, report, victim):
    drift = [scale(1 + i * 1e-5, None, name, "L0.kv") for i, name in enumerate("abc")]
    result = report(record(tap, [Ask("a"), Ask("b"), Ask("c")], *drift, scale(-1, 3, victim, "L1.kv")))
    assert [(fault["req"], fault["step"]) for fault in result.faults] == [(victim, 3)]


@pytest.mark.parametrize("victim", "ab")
def test_an_earlier_twin_has_a_vote(tap, report, victim):
    asks = [Ask("early"), Ask("a", start=9), Ask("b", start=9)]
    assert [fault["req"] for fault in report(record(tap, asks, scale(-1, 11, victim, "L1.kv"))).faults] == [victim]


def test_two_twins_may_leave_it_open(tap, report):
    assert "cannot tell which" in report(record(tap, TWINS, scale(-1, 3, "one", "L0.mlp.in"))).findings[0]["message"]


ROUNDING, UNEXPLAINED, FAULT = ("pair_split", 0), ("unexplained", 3), ("pair_split", 1)


@pytest.mark.parametrize(
    ("asks", "step", "factor", "head", "verdict"),
    [
        (TWINS, 3, 1.0001, {}, ROUNDING),
        (TWINS, 3, 1.003, {}, FAULT),
        (TWINS, 3, 1.003, BF16, ROUNDING),
        (TWINS, 3, 1.1, BF16, FAULT),
        (TWINS, 3, 1.1, {"moe": True}, FAULT),
        (APART, 22, 1.02, {}, FAULT),
        (APART, 22, 1.001, {"device": "cuda"}, ROUNDING),
        (APART, 22, 1.02, {"device": "cuda"}, UNEXPLAINED),
        (APART, 22, 1.01, BF16, ROUNDING),
        (APART, 22, 1.1, BF16, UNEXPLAINED),
        (APART, 22, 1.5, BF16, FAULT),
        (TWINS, 3, 1.1, {"moe": True} | BF16, UNEXPLAINED),
        (APART, 22, 4, {"moe": True}, FAULT),
        (APART, 22, 4, {"quantized": True}, FAULT),
        (APART, 22, torch.nan, {"moe": True}, FAULT),
        (IN_TURN, 6, 1.02, {"moe": True}, FAULT),
        (IN_TURN, 8, 1.02, {"moe": True}, FAULT),
        (IN_TURN, 8, 1.1, {"moe": True} | BF16, UNEXPLAINED),
        (IN_TURN, 8, 1.05, {"quantized": True}, ROUNDING),
        (IN_TURN, 8, 1.5, {"quantized": True}, FAULT),
    ],
)
def test_what_counts_as_rounding(tap, report, asks, step, factor, head, verdict):
    result = report(record(tap, asks, scale(factor, step, "two", "L1.kv"), head=head))
    assert (*(kind for kind in result.kinds if kind != "nonfinite"), result.code) == verdict


def test_no_route_explains_a_split_in_the_first_mixer(tap, report):
    result = report(record(tap, APART, scale(1.1, 22, "two", "L0.kv"), head={"moe": True}))
    assert result.first("severity", "req", "checkpoint") == ("fault", "two", "L0.kv")


def test_a_route_may_flip_in_a_repeated_batch_once_rounding_has_begun(tap, report):
    drift = scale(1.0001, 7, "two", "L2.kv"), scale(1.02, 8, "two", "L1.kv")
    assert report(record(tap, IN_TURN, *drift, head={"moe": True})).faults == []


def test_rounding_that_grows_is_no_fault_and_hides_none(tap, report):
    drift = [scale(1 + 0.004 * (1 + at), None, "two", name) for at, name in enumerate(NAMES)]
    note = report(record(tap / "healthy", TWINS, *drift, head=BF16)).findings[0]
    assert (note["severity"], note["missing_evidence"], note["layer"]) == ("note", False, 2)  # the widest
    result = report(record(tap / "damaged", TWINS, *drift, scale(5, 6, "two", "L2.mlp.in"), head=BF16))
    assert [(f["severity"], f["step"], f["checkpoint"]) for f in result.findings] == [("fault", 6, "L2.mlp.in")]


def test_a_split_in_one_ranks_shard(tap, report):
    assert report(record(tap, TWINS, scale(3, 4, "two", "L1.kv", rank=1), ranks=2)).first("rank", "layer") == (1, 1)


def test_nothing_is_compared_after_tokens_part(tap, report):
    result = report(record(tap, TWINS, scale(-1, 3, "two", "logits"), scale(0, 3, "two", "picks")))
    assert result.rows["pairs"] == 5
    assert result.findings[0]["evidence"]["tokens_part_at"] == 5


def test_all_pairs_lists_every_step(tap, cli, report):
    record(tap, TWINS, scale(3, 4, "two", "L1.kv"))
    pairs = report(tap, "--all-pairs").json["pairs"]
    assert [(pair["step"], pair["first_diff"]) for pair in pairs[2:]] == [
        (step, "L1.kv" if step == 4 else None) for step in range(1, 9)
    ]
    assert cli(tap, "--all-pairs").out.count("one / two: identical") == 9
    assert "identical (" not in cli(tap).out


def test_the_faults_own_step_is_enough(tap, report):
    record(tap, TWINS, scale(1.1, 4, "two", "L1.kv"), head=BF16)
    assert [report(tap, "--steps", steps).code for steps in ("4", "-3", "5-")] == [1, 0, 0]


def test_the_next_command_runs(tap, report):
    command = report(record(tap, TWINS, scale(3, 4, "two", "L1.kv"))).findings[0]["next"]
    assert report(*shlex.split(command)[1:]).first("checkpoint", "req") == ("L1.kv", "two")
