"""Positions, fed tokens and frozen checkpoints. tests/hooks/vllm/test_gallery.py plants the same faults in vLLM."""

import json
from dataclasses import replace

import pytest
import torch

from tests.toy import TWINS, Ask, edit_lines, header, record

SOLO = [Ask("solo", steps=12)]


def shift(name, step, req, by=1, back=0):
    def tamper(at_step, rank, rows, tensors):
        if at_step == step:
            tensors[name][rows[req] - back] += by

    return tamper


def freeze(name, first, last=99, rank=None, value=None):
    def tamper(step, at_rank, rows, tensors):
        if first <= step <= last and rank in (None, at_rank):
            tensors[name][rows["solo"]] = torch.arange(64.0) if value is None else value

    return tamper


@pytest.mark.parametrize(("step", "back", "source"), [(1, 1, "prompt"), (1, 0, "prompt"), (5, 0, "sample")])
def test_a_wrong_token(tap, report, step, back, source):
    result = report(record(tap, TWINS, shift("tokens", step, "other", back=back)))
    assert result.kinds == ["wrong_token_fed"]
    assert result.first("step", "req", "pos") == (step, "other", step - back)
    assert result.findings[0]["evidence"]["source"] == source
    assert (report(tap, "--req", "one").code, report(tap, "--steps", f"{step}-").code) == (0, 1)


@pytest.mark.parametrize(("step", "back", "by"), [(1, 2, 1), (1, 1, 3), (4, 0, 1), (4, 0, -2)])
def test_a_wrong_position_is_reported_once(tap, report, step, back, by):
    result = report(record(tap, TWINS, shift("positions", step, "two", by, back)))
    assert result.kinds.count("position_break") == 1
    assert result.first("kind", "step", "req", "pos") == ("position_break", step, "two", step + 1 - back + by)


def test_a_lost_step_breaks_no_chain(tap, report):
    edit_lines(record(tap) / "tap-rank0.jsonl", lambda lines: lines[:3] + lines[5:])
    result = report(tap)
    assert (result.kinds, result.rows["positions"], result.rows["fed"]) == (["missing_steps"], 20, 20)


def test_an_admission_left_over_from_a_lost_step(tap, report):
    def lose_the_first_step(lines):
        first, second = json.loads(lines[1]), json.loads(lines[2])
        return [lines[0], json.dumps(second | {"admitted": first["admitted"]}).encode() + b"\n", *lines[3:]]

    edit_lines(record(tap) / "tap-rank0.jsonl", lose_the_first_step)
    assert report(tap).kinds == ["missing_steps"]


def test_the_disk_budget_spares_a_break_and_the_step_before(tap, report):
    for step in range(20, 25):  # one of these opens a segment
        folder = record(tap / str(step), [Ask("solo", steps=70)], shift("tokens", step, "solo"), max_bytes=40_000)
        assert "VLLM_TAP_MAX_MB removed" in report(folder).unchecked
        assert report(folder).first("kind", "step") == ("wrong_token_fed", step)


def test_a_frozen_checkpoint_is_dated_from_its_first_repeat(tap, report):
    result = report(record(tap, SOLO, freeze("L1.mlp.in", 4), freeze("L1.mlp.out", 4)))
    assert result.kinds == ["frozen"]
    assert result.first("severity", "step", "layer", "checkpoint", "last_good") == ("fault", 5, 1, "L1.mlp.in", "L1.kv")


@pytest.mark.parametrize(
    ("tamper", "ranks", "kinds"),
    [
        (freeze("L1.mlp.in", 4, 5), 1, []),
        (freeze("L1.kv", 4, rank=0), 2, []),
        (freeze("L1.kv", 4), 2, ["frozen"]),
        (freeze("L1.mlp.in", 4, value=torch.nan), 1, ["nonfinite"]),
    ],
    ids=["two tokens", "one shard", "all shards", "nan"],
)
def test_what_counts_as_frozen(tap, report, tamper, ranks, kinds):
    assert report(record(tap, SOLO, tamper, ranks=ranks)).kinds == kinds


def test_a_block_of_zeros_is_a_note(tap, report):
    result = report(record(tap, SOLO, freeze("L1.mlp.out", 1, value=0)))
    assert (result.code, result.kinds) == (0, ["frozen"])


def test_ids_may_repeat(tap, report):
    table = [replace(each, discrete=each.name == "L1.mlp.in") for each in header().checkpoints]
    assert report(record(tap, SOLO, freeze("L1.mlp.in", 4), head={"checkpoints": table})).kinds == []
