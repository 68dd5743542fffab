"""Scales that are powers of two repeat from token to token, and the least rounding can double one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tapreport.tap.format import roles
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.step_range import StepRange
from tapreport.tap.noise import floor
from tests import toy
from tests.toy import Ask

NAMES = ["L0.kv", "L0.kv.scale", "L1.kv", "L1.kv.scale", "L1.idx.q", "L1.idx.weights", "L1.idx.kv", "L1.mla.out"]
TWINS = Ask("one"), Ask("two")
STEP = 4


def quantize(values, groups, tips=()):
    """In place. A group in `tips` gets the next scale up, as if its largest value had rounded over the edge."""
    tiles = values.view(groups, -1)
    scales = (tiles.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
    scales[list(tips)] *= 2
    tiles.copy_((tiles / scales).to(torch.float8_e4m3fn))
    return scales[:, 0]


def stored(tipped=None, tips=(), damage=None):
    """Lays out the caches as vLLM does. In one row of "two", `tips` of `tipped` tip, and `damage` is done."""

    def tamper(step, rank, rows, tensors):
        for row in range(len(tensors["L0.kv"])):
            chosen = step == STEP and row == rows.get("two")
            for name, groups in {"L0.kv": 4, "L1.kv": 4, "L1.idx.q": 2, "L1.idx.kv": 1}.items():
                values = tensors[name][row]
                values[:: len(values) // groups] = 5  # a trained model's largest channels are the same for every token
                scales = quantize(values, groups, tips if chosen and name == tipped else ())
                if name == "L1.idx.q":
                    tensors["L1.idx.weights"][row] *= torch.nn.functional.pad(scales, (0, toy.WIDTH - groups))
                elif groups == 4:
                    tensors[f"{name}.scale"][row] = torch.nn.functional.pad(scales, (0, toy.WIDTH - groups))
            if chosen and damage:
                damage({name: tensor[row] for name, tensor in tensors.items() if name in NAMES})

    return tamper


@pytest.fixture
def record(monkeypatch, tmp_path):
    monkeypatch.setattr(toy, "NAMES", NAMES)

    def run(name, *tampers, asks=TWINS, head=None, **settings):
        head = {"dtype": "bfloat16", "quantized": True, "level": "light"} | (head or {})
        return toy.record(tmp_path / name, asks, *tampers, head=head, **settings)

    return run


TIPS = [("L1.kv", [2]), ("L1.kv", [0, 1]), ("L0.kv", [0, 1, 2, 3]), ("L1.idx.q", [1]), ("L1.idx.kv", [0])]


@pytest.mark.parametrize(("name", "tips"), TIPS)
def test_scales_that_repeat_or_tip_are_healthy(record, report, capfd, name, tips):
    good = record("good", stored(), vectors=StepRange(STEP, STEP))
    tipped = record("tipped", stored(name, tips), vectors=StepRange(STEP, STEP))
    assert "FAULT" not in capfd.readouterr().err
    result = report(tipped)
    assert (result.code, result.faults) == (0, [])
    assert "halved or doubled its scales" in result.unchecked
    compared = report("diff", good, tipped)
    assert (compared.code, "halved or doubled its scales" in compared.unchecked) == (0, True)
    dumps = [each / f"vec-rank0-step{STEP}.pt" for each in (good, tipped)]
    assert report("compare", *dumps, "--req", "two", "--pos", STEP + 1).code == 0


def test_the_indexer_rounds_as_fp8_in_a_model_that_does_not(record, report):
    def next_code(row):
        row["L1.idx.kv"][0] += 32

    assert report(record("tap", stored(damage=next_code), head={"dtype": "float32", "quantized": False})).code == 0


DAMAGE = {
    "a scale alone is doubled": ("L1.kv.scale", (), lambda row: row["L1.kv.scale"].mul_(2)),
    "a scale is far off": ("L1.kv", [1], lambda row: row["L1.kv.scale"][0].mul_(64)),
    "the values alone are halved": ("L1.kv", (), lambda row: row["L1.kv"].mul_(0.5)),
    "the values are negated": ("L1.kv", [1], lambda row: row["L1.kv"].neg_()),
    "the values are another row's": ("L1.kv", [1], lambda row: row["L1.kv"].copy_(row["L0.kv"].flip(0))),
    "nothing was written": ("L1.kv", (), lambda row: (row["L1.kv"].zero_(), row["L1.kv.scale"].zero_())),
    "what follows a tip is wrong": ("L1.mla.out", [1], lambda row: row["L1.mla.out"].mul_(-3)),
    "the indexer's key is partly lost": ("L1.idx.kv", (), lambda row: row["L1.idx.kv"][1:24].zero_()),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_still_found(record, report, capfd, case):
    name, tips, damage = DAMAGE[case]
    tap = record("tap", stored("L1.kv", tips, damage))
    assert tips or f"FAULT pair_split step {STEP} rank 0 req two at {name};" in capfd.readouterr().err
    result = report(tap)
    assert (result.code, *result.first("kind", "step", "checkpoint")) == (1, "pair_split", STEP, name)


@pytest.mark.parametrize(("name", "value"), [("L1.kv.scale", 0), ("L1.kv", 3)])
def test_unwritten_scales_and_stale_values_are_frozen(record, report, capfd, name, value):
    tap = record("tap", stored(), lambda *args: args[-1][name].fill_(value), asks=[Ask("a")])
    assert f"req a at {name};" in capfd.readouterr().err
    result = report(tap)
    assert (result.code, *result.first("kind", "checkpoint")) == (1, "frozen", name)


@pytest.mark.parametrize("output", ["fingerprints", "journal"])
def test_an_older_recorder_s_alarms_are_dropped(record, report, capfd, monkeypatch, output):
    table = [Checkpoint(name, int(name[1])) for name in NAMES]
    with monkeypatch.context() as older:
        older.setattr(roles, "SCALE", "unknown")
        older.setattr(floor, "tipped", lambda distances, _: np.zeros(distances.distance.shape, bool))
        table = [replace(each, role=roles.OTHER) if "scale" in each.name else each for each in table]
        head = {"checkpoints": [*table, Checkpoint("logits", masked=True)]}
        tap = record("tap", stored("L0.kv", [0, 1, 2, 3]), head=head, output=output)
    alerts = capfd.readouterr().err
    assert "FAULT frozen" in alerts and "FAULT pair_split" in alerts
    assert report(tap).faults == []


def test_diff_finds_scales_that_are_wrong_in_every_row(record, report):
    bad = record("bad", stored(), lambda *args: args[-1]["L1.kv.scale"].mul_(2))
    result = report("diff", record("good", stored()), bad)
    assert (result.code, *result.first("checkpoint")) == (1, "L1.kv.scale")
