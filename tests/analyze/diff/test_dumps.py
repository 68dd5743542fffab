import os

import pytest
import torch

from tapreport.tap.format.step_range import StepRange
from tests.toy import NAMES, Ask, record, scale

ONES = torch.ones(1, 8)


@pytest.fixture
def dump(tmp_path):
    """Writes a dump as glm53 does: no prefix keys and no table of checkpoints."""

    def write(name, cps, rows=({"req": "r", "pos": 5, "tok": 9},)):
        torch.save({"rows": list(rows), "cps": cps, "extra": {}}, tmp_path / name)
        return tmp_path / name

    return write


def test_figures_and_the_first_mark(dump, cli, report):
    a = dump("a.pt", {"L0.x": ONES * 1.01, "L1.x": ONES * 1.5, "L2.x": -ONES, "only.a": ONES})
    b = dump("b.pt", {"L2.x": ONES, "L1.x": ONES, "L0.x": ONES, "only.b": ONES})
    result = report("compare", a, b, "--pos", 5)
    assert (result.code, *result.first("checkpoint", "layer", "last_good")) == (1, "L1.x", 1, "L0.x")
    figures = [figure for m in result.json["checkpoints"] for figure in (m["max_abs"], m["rel"], m["cosine"])]
    assert figures == pytest.approx([0.01, 0.01, 1, 0.5, 0.5, 1, 2, 2, -1], abs=1e-6)
    assert [skipped["what"] for skipped in result.json["not_compared"]] == ["only.a", "only.b"]
    text = cli("compare", a, b, "--pos", 5).out
    assert [line.split()[0] for line in text.splitlines() if "<- first" in line] == ["L1.x"]
    assert "second opinion, not ground truth" in text
    assert report("compare", a, b, "--pos", 5, "--rel", 0.001).first("checkpoint") == ("L0.x",)
    assert report("--compare", a, b, "--pos", 5, "--rel", 3).code == 0


@pytest.mark.parametrize(
    ("x", "y", "code"),
    [
        ([1.0, torch.nan], [1.0, 0.0], 1),
        ([1.0, torch.nan], [1.0, torch.nan], 1),
        ([1.0, -torch.inf], [1.0, 0.0], 1),
        ([1.0, -torch.inf], [1.0, -torch.inf], 0),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([1.0, 0.0], [0.0, 0.0], 1),
        ([2**40, 1], [2**40 + 1, 1], 1),
        ([3, 1], [3, 1], 0),
        ([1.0, 2.0], [1.0], 3),
    ],
)
def test_special_values(dump, cli, report, x, y, code):
    paths = dump("a.pt", {"c": torch.tensor([x])}), dump("b.pt", {"c": torch.tensor([y])})
    assert report("compare", *paths, "--pos", 5).code == cli("compare", *paths, "--pos", 5).code == code


def test_integers_are_counted(dump, cli):
    paths = dump("a.pt", {"topk": torch.tensor([[1, 2, 3]])}), dump("b.pt", {"topk": torch.tensor([[1, 5, 6]])})
    assert "2 of 3 entries differ" in cli("compare", *paths, "--pos", 5).out


def test_rows_are_paired_by_prefix(tap, report):
    asks = [Ask("noise", (4, 5, 3)), Ask("live"), Ask("replay", start=3), Ask("decoy", (6, 5, 3), start=3)]
    record(tap, asks, scale(2, 1, "live", "L1.kv"), vectors=StepRange())
    first, third = tap / "vec-rank0-step1.pt", tap / "vec-rank0-step3.pt"
    result = report("compare", first, third, "--pos", 2)
    assert result.first("req", "other_req", "checkpoint") == ("live", "replay", "L1.kv")
    assert report("compare", first, third, "--pos", 2, "--req", "noise", "--req", "decoy").code == 3
    early = report("compare", first, third, "--pos", 1)
    assert (early.code, len(early.json["checkpoints"]), "logits" in early.unchecked) == (0, len(NAMES), True)


def test_an_ambiguous_position_asks_for_req(dump, cli):
    rows = [{"req": req, "pos": 5, "tok": 9} for req in ("left", "right")]
    a, b = dump("a.pt", {"c": torch.tensor([[1.0], [2.0]])}, rows), dump("b.pt", {"c": torch.ones(1, 1)})
    asked = cli("compare", a, b, "--pos", 5)
    assert (asked.code, "--req" in asked.err, "left and right" in asked.err) == (2, True, True)
    assert [cli("compare", a, b, "--pos", 5, "--req", req).code for req in ("left", "right", "nobody")] == [0, 1, 2]


def test_different_shards_are_not_compared(tap, report):
    record(tap, [Ask("solo")], ranks=2, vectors=StepRange(2, 2))
    result = report("compare", tap / "vec-rank0-step2.pt", tap / "vec-rank1-step2.pt", "--pos", 3)
    assert (result.code, [skipped["what"] for skipped in result.json["not_compared"]]) == (0, NAMES[::3])


def test_bad_input_is_named_and_no_code_runs(dump, tmp_path, cli):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    good = dump("good.pt", {"c": ONES})
    (tmp_path / "cut.pt").write_bytes(good.read_bytes()[:200])
    torch.save(ONES, tmp_path / "tensor.pt")
    for path in (dump("code.pt", {"c": Payload()}), *(tmp_path / name for name in ("cut.pt", "tensor.pt", "none.pt"))):
        result = cli("compare", path, good, "--pos", 5)
        assert (result.code, path.name in result.err, "Traceback" in result.err) == (2, True, False)
    assert not (tmp_path / "ran").exists()
    assert "Its positions: 5" in cli("compare", good, good, "--pos", 6).err
    assert cli("--compare", good, good).code == 2


def noisy(step, rank, rows, tensors):
    """Rounding of 2% in the first checkpoint, and of 8% in the rest."""
    for name in NAMES:
        wobble = torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(step))
        tensors[name] += wobble * (0.02 if name == NAMES[0] else 0.08)


def shapeless(step, rank, rows, tensors):
    tensors["L0.kv"] += 0.1 * tensors["L0.kv"].flip(1)


@pytest.mark.parametrize(
    ("dtype", "tampers", "codes", "pattern"),
    [
        ("float32", [scale(1.01, None, "a", "L1.kv")], (1, 0), "scaled"),
        ("bfloat16", [noisy], (0, 1), None),
        ("bfloat16", [noisy, scale(1.5, None, "a", "L1.kv")], (1, 1), "scaled"),
        ("bfloat16", [shapeless], (3, 1), None),
    ],
)
def test_the_noise_floor_unless_rel_is_given(tmp_path, cli, report, dtype, tampers, codes, pattern):
    paths = [
        record(tmp_path / name, [Ask("a")], *own, head={"dtype": dtype}, vectors=StepRange(2, 2)) / "vec-rank0-step2.pt"
        for name, own in (("a", tampers), ("b", []))
    ]
    result = report("compare", *paths, "--pos", 3)
    assert (result.code, report("compare", *paths, "--pos", 3, "--rel", 0.05).code) == codes
    assert [(f["checkpoint"], f["evidence"]["pattern"]["name"]) for f in result.faults] == [("L1.kv", pattern)] * bool(
        pattern
    )
    assert "floor" in cli("compare", *paths, "--pos", 3).out


def test_another_positions_row(dump, cli):
    rows, values = (
        [{"req": "r", "pos": pos, "tok": pos} for pos in (4, 5)],
        torch.eye(2, 8) + torch.arange(8) * torch.eye(2, 1),
    )
    result = cli("compare", dump("a.pt", {"c": values[:1]}, rows[1:]), dump("b.pt", {"c": values}, rows), "--pos", 5)
    assert "another row: that of r at position 4" in result.out
