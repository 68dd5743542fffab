import json

import pytest
import torch

from tests.toy import TWINS, Ask, edit_lines, record, scale


def test_the_first_non_finite_checkpoint_is_reported_once(tap, report):
    inject = [scale(torch.inf, step, "other", name) for step in (3, 4) for name in ("L1.mlp.out", "L2.kv")]
    result = report(record(tap, TWINS, *inject))
    assert result.kinds == ["nonfinite"]
    assert result.first("step", "req", "layer", "checkpoint", "last_good") == (3, "other", 1, "L1.mlp.out", "L1.mlp.in")


def test_a_nan_comes_before_the_splits_that_it_causes(tap, cli, report):
    result = report(record(tap, TWINS, scale(torch.nan, 3, "one", "L1.mlp.out", rank=1), ranks=2))
    assert result.kinds == ["nonfinite", "rank_checkpoint", "pair_split"]
    assert result.first("rank", "req") == (1, "one")
    assert cli(tap).out.count("  then: ") == 2


def set_logits(values, pick):
    def tamper(step, rank, rows, tensors):
        if step == 2:
            tensors["logits"][rows["solo"], : len(values)] = torch.tensor(values)
            tensors["picks"][rows["solo"]] = pick

    return tamper


@pytest.mark.parametrize(
    ("values", "pick", "kinds"),
    [
        ([9.0, 9.0, 9.0], 2, []),
        ([9.0] * 20, 19, []),
        ([9.0, -torch.inf], 0, []),
        ([9.0, 8.999], 1, ["sampler"]),
        ([9.0, -9.0], 1, ["sampler"]),
        ([9.0, *[-torch.inf] * 63], 5, ["sampler"]),
    ],
)
def test_a_greedy_token_is_judged_by_its_value(tap, report, values, pick, kinds):
    result = report(record(tap, [Ask("solo")], set_logits(values, pick)))
    assert (result.kinds, result.rows["sampler"]) == (kinds, 8)


@pytest.mark.parametrize(("host", "speculative", "code"), [(1, False, 1), (1, True, 0), (-1, True, 1)])
def test_the_hosts_counter_is_a_bound_only_with_speculation(tap, report, host, speculative, code):
    def shift(lines):
        step = json.loads(lines[3])
        step["host_computed"][0] += host
        return [*lines[:3], json.dumps(step).encode() + b"\n", *lines[4:]]

    edit_lines(record(tap, head={"speculative": speculative}) / "tap-rank0.jsonl", shift)
    assert report(tap).code == code


def test_a_position_that_leaves_its_counter(tap, report):
    result = report(record(tap, TWINS, scale(0, 5, "other", "positions")))
    assert result.first("step", "req") == (5, "other")
    assert "host_dev_mismatch" in result.kinds
