"""Where twins split, when a checkpoint holds ids."""

from dataclasses import replace

import pytest
import torch

from tests.toy import TWINS, WIDTH, header, record, scale

TABLE = [replace(each, discrete=each.name == "L1.mlp.in") for each in header().checkpoints]
FLIPPED = 1 + 0.05 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))  # as after a flipped route
FLIP = [scale(1.01, 4, "two", "L1.mlp.in"), scale(FLIPPED, 4, "two", "L1.mlp.out")]


@pytest.mark.parametrize(("rounding", "severity"), [([], "fault"), ([scale(1.00001, 4, "two", "L0.kv")], "note")])
def test_other_ids_are_a_fault_unless_rounding_came_first(tap, report, rounding, severity):
    result = report(record(tap, TWINS, *rounding, FLIP[0], head={"checkpoints": TABLE, "dtype": "bfloat16"}))
    assert (result.kinds, *result.first("severity")) == (["pair_split"], severity)


@pytest.mark.parametrize(("dtype", "code"), [("float32", 1), ("bfloat16", 0)])
@pytest.mark.parametrize("table", [TABLE, header().checkpoints], ids=["route seen", "route unseen"])
def test_float32_rounding_does_not_excuse_a_route_in_one_batch(tap, report, table, dtype, code):
    rounding = scale(1.00001, None, "two", "L0.kv")
    result = report(record(tap, TWINS, rounding, *FLIP, head={"checkpoints": table, "moe": True, "dtype": dtype}))
    assert result.code == code
    assert [(fault["step"], fault["layer"]) for fault in result.faults] == [(4, 1)] * code
