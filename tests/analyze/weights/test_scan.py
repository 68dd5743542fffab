import csv
import random

import numpy as np
import pytest
import torch

from tapreport.analyze.weights import progress
from tapreport.analyze.weights.scan import summary
from tests.analyze.weights import made
from tests.analyze.weights.made import FLOATS, FORMATS, INTEGERS, randn, small_model


@pytest.fixture
def scan(weights, tmp_path):
    return lambda tensors, *args: weights("scan", made.pt(tmp_path / "w", tensors), *args)


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_describes(row, values):
    finite = values[np.isfinite(values)]
    assert (row["min"], row["max"]) == (finite.min(), finite.max())
    assert (row["mean"], row["std"]) == pytest.approx((finite.mean(), finite.std()), rel=1e-9, abs=1e-12)
    assert (row["nan"], row["inf"], row["zeros"]) == (
        np.isnan(values).sum(),
        np.isinf(values).sum(),
        (values == 0).sum(),
    )
    edges = row["bin_start"] + row["bin_width"] * np.arange(len(row["bin_counts"]) + 1)
    assert row["bin_counts"] == np.histogram(finite, edges)[0].tolist() and sum(row["bin_counts"]) == finite.size
    assert len(row["histogram"]) == len(row["bin_counts"]) <= 16


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.float8_e8m0fnu, torch.bool], ids=str)
@pytest.mark.parametrize("shape", [(7, 9), (301, 499)])
def test_statistics_equal_numpys(scan, dtype, shape):
    tensor = (torch.randn(shape) * 3).to(dtype) if dtype.is_floating_point else torch.randint(100, shape).to(dtype)
    outcome = scan({"w": tensor})
    (row,) = outcome.json["tensors"]
    assert (outcome.code, row["shape"], f"torch.{row['dtype']}") == (0, list(shape), str(dtype))
    assert_describes(row, tensor.double().numpy())


@pytest.mark.parametrize("save", FORMATS)
def test_tiles_merge_to_the_whole(weights, tmp_path, save, small_tiles):
    ramp = (torch.randn(40, 30) * torch.logspace(-6, 1, 40)[:, None]).T
    ramp[:3], ramp[29, 5], ramp[11, 38] = 0, torch.nan, torch.inf
    narrow = 1000 + torch.randn(500, dtype=torch.float64) * 1e-3
    tensors = {"ramp": ramp, "narrow": narrow, "ones": torch.ones(99)}
    rows = {row["tensor"]: row for row in weights("scan", save(tmp_path / "w", tensors)).json["tensors"]}
    for name, tensor in tensors.items():
        assert_describes(rows[name], tensor.double().numpy())
    assert rows["ramp"]["first_bad"] == [11, 38]


@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize("save", [made.pt, made.safetensors])
def test_packed_fp4_counts_two_values_a_byte(weights, tmp_path, save, repeats):
    packed = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0xF9]] * repeats, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    (row,) = weights("scan", save(tmp_path / "w", {"w": packed})).json["tensors"]
    assert row["shape"] == [repeats, 10]
    assert_describes(row, np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6] * repeats))


def test_empty_scalar_and_extreme_tensors(scan):
    limits = torch.finfo(torch.float64)
    tensors = {
        "empty": torch.zeros(0, 4),
        "scalar": torch.tensor(torch.nan),
        "widest": torch.tensor([limits.min, limits.max, 5e-324], dtype=torch.float64),
        "tiniest": torch.tensor([5e-324, 0], dtype=torch.float64),
        "long": torch.tensor([-(2**63), 2**63 - 1]),
        "complex": torch.tensor([3 + 4j]),
    }
    outcome = scan(tensors)
    rows = outcome.json["tensors"]
    assert [row["max"] for row in rows] == [None, None, limits.max, 5e-324, 2**63 - 1, 5]
    assert [(f["kind"], f["evidence"]["index"]) for f in outcome.findings] == [
        ("nonfinite_weight", []),
        ("huge_weight", [0]),
    ]


@pytest.mark.parametrize("rows", [4, 9000])
def test_large_is_a_note_and_huge_a_fault(scan, rows):
    w = randn(rows, 8)
    w[2, 5] = -250
    raw = {"ints": torch.tensor([10**9]), "fp8": torch.tensor([448.0]).to(torch.float8_e4m3fn)}
    outcome = scan({"w": w} | raw)
    assert (outcome.code, outcome.kinds, outcome.findings[0]["evidence"]["index"]) == (0, ["large_weight"], [2, 5])
    assert [row["large"] for row in outcome.json["tensors"]] == [1, 0, 0]
    assert scan({"w": w}, "--large", 250).findings == []
    assert scan({"w": w}, "--large", "nan").code == 2
    w[3, 1] = 1e31
    outcome = scan({"w": w})
    assert (outcome.code, outcome.kinds, outcome.json["tensors"][0]["first_bad"]) == (1, ["huge_weight"], [3, 1])


def test_parameters_leave_out_aliases_and_training_state(scan):
    w = randn(4, 4)
    optimizer = {"state": {0: {"step": torch.tensor(5000.0), "exp_avg": randn(4, 4)}}}
    saved = {"model": {"a": w, "b": w}, "optimizer": optimizer, "best_loss": torch.tensor(torch.inf)}
    outcome = scan(saved)
    assert (outcome.code, outcome.json["parameters"], outcome.kinds) == (0, 16, ["nonfinite_weight"])
    optimizer["state"][0]["exp_avg"][1, 1] = torch.nan
    assert [finding["tensor"] for finding in scan(saved).faults] == ["optimizer.state.0.exp_avg"]


def test_a_csv_cut_anywhere_resumes_to_the_same_file_and_verdict(weights, tmp_path, monkeypatch):
    tensors = small_model()
    tensors["model.embed_tokens.weight"][3, 3] = torch.nan
    path, out = made.pt(tmp_path / "w", tensors), tmp_path / "scan.csv"
    first, whole = weights("scan", path, "--csv", out), out.read_bytes()
    assert [row["tensor"] for row in table(out)] == list(tensors)
    scanned, summarize = [], summary._summarize
    monkeypatch.setattr(summary, "_summarize", lambda tensor, *args: scanned.append(1) or summarize(tensor, *args))
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for length in [0, *ends, *(end - 2 for end in ends), *random.Random(0).sample(range(len(whole)), 20)]:
        out.write_bytes(whole[:length])
        scanned.clear()
        again = weights("scan", path, "--csv", out)
        assert (out.read_bytes(), again.json["tensors"], again.faults) == (whole, first.json["tensors"], first.faults)
        assert len(scanned) == sum(end - 1 > length for end in ends[1:])


def test_rows_of_other_weights_are_kept_but_not_believed(scan, tmp_path):
    out = tmp_path / "scan.csv"
    assert scan({"w": torch.ones(3)}, "--csv", out).code == 0
    outcome = scan({"w": torch.tensor([1, torch.nan, 1])}, "--csv", out)
    assert (outcome.code, outcome.kinds) == (1, ["nonfinite_weight", "not_resumed"])
    assert [table(path)[0]["nan"] for path in (out, tmp_path / "scan.csv.1")] == ["1", "0"]


def test_a_foreign_file_is_not_overwritten(scan, tmp_path):
    for content in ("name,price\nx,3\n", "\nnotes\n"):
        (tmp_path / "mine.csv").write_text(content)
        assert scan({"w": randn(2)}, "--csv", tmp_path / "mine.csv").code == 2
        assert (tmp_path / "mine.csv").read_text() == content
    assert "cannot write" in scan({"w": randn(2)}, "--csv", tmp_path / "no/folder.csv").err


def test_names_stay_text(cli, weights, tmp_path):
    names = ["=1+1", "'=1+1", "+a", "-a", "@a", " =a", "\t=a", 'a,"b"', "a\nb", "a\\nb", "\x1b[2J", "[bold]a", "\ud800"]
    path, out = made.pt(tmp_path / "w", {name: torch.tensor([torch.nan]) for name in names}), tmp_path / "scan.csv"
    for args in (
        ["scan", "--csv", out],
        ["verify", "--scan-finite"],
        ["diff", made.pt(tmp_path / "x", {"x": randn(1)})],
    ):
        shown = cli("weights", *args, path).out
        assert "\\x1b[2J" in shown and "[bold]a" in shown and not {"\x1b", "\t"} & set(shown)
    cells = [row["tensor"] for row in table(out)]
    assert len(set(cells)) == len(names) == len(out.read_text().splitlines()) - 1
    assert not any(cell.strip().startswith(("=", "+", "-", "@")) for cell in cells)
    assert [row["tensor"] for row in weights("scan", path, "--csv", out).json["tensors"]][:-1] == names[:-1]


@pytest.mark.parametrize("on_screen", [True, False])
def test_only_long_runs_show_progress_and_on_stderr(scan, monkeypatch, on_screen):
    monkeypatch.setattr("sys.stderr.isatty", lambda: on_screen)
    monkeypatch.setenv("TERM", "xterm")
    assert scan(small_model()).err == ""
    monkeypatch.setattr(progress, "BAR_AFTER_S", 0)
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0)
    outcome = scan(small_model())
    assert outcome.json["verdict"] == "clean" and ("━" if on_screen else "scan: 100%") in outcome.err
