from pathlib import Path

import numpy as np
import pytest

from tapreport.analyze.checks.leads import longest_loop
from tests.analyze.made import NOON, Served, write_run

PRETRAINED = Path(__file__).parents[3] / "fixtures" / "taps" / "pretrained"


def fresh(count, seed=0):
    return np.random.default_rng(seed).integers(100, 50_000, count).tolist()


@pytest.mark.parametrize(
    ("tokens", "loop"),
    [
        (fresh(10) + [7] * 16, (10, 1, 16)),
        (fresh(10) + [1, 2, 3] * 9 + fresh(30, 1), (10, 3, 27)),
        (fresh(5) + fresh(150, 1) * 3, (5, 150, 450)),
        ([1, 1, 1, 1, 1, 2, 1, 1, 1, 1, 1, 3] * 4, (0, 12, 48)),
        (fresh(40) * 2, None),  # a quotation
        (fresh(10) + [0] * 12 + fresh(10, 1), None),  # a long number
        ([token for row in range(30) for token in (1, 2, 3, 4, 5, 100 + row)], None),  # a table
        ([], None),
    ],
)
def test_loops(tokens, loop):
    assert longest_loop(np.array(tokens, np.int64)) == loop


def traffic(count, mean, temperature):
    logprobs = -np.random.default_rng(count).exponential(mean, (count, 60))
    sampling = {"temperature": temperature}
    return [
        Served(f"t{temperature}-{n}", [1], fresh(60, n), 1, own.tolist(), 0, sampling) for n, own in enumerate(logprobs)
    ]


def test_leads_are_listed_and_change_no_verdict(tap, tmp_path, report, cli):
    odd = [
        Served("loops", [1], fresh(10) + [4, 5] * 20),
        Served("garbled", [1], fresh(200), logprobs=[-0.5] * 160 + [-7.0] * 40, sampling={"temperature": 0}),
        Served("short", [1], fresh(2), logprobs=[-9.0, -9.0]),
    ]
    result = report(write_run(tap, traffic(40, 0.5, 0) + traffic(8, 3, 1) + odd))  # sampling is less likely than greed
    leads = [(lead["kind"], lead["req"], lead["step"], lead["time"] - NOON) for lead in result.json["leads"]]
    assert (result.code, result.findings, leads) == (
        0,
        [],
        [("loop", "loops", 11, 11), ("unlikely", "garbled", 169, 169)],
    )
    assert [lead["req"] for lead in report(tap, "--req", "garbled").json["leads"]] == ["garbled"]
    text = cli(tap, "--html", tmp_path / "page.html").out
    assert text.startswith("CLEAN")
    for shown in (text, (tmp_path / "page.html").read_text()):
        assert "its output loops: 2 tokens, 20 times over" in shown


def test_nothing_is_unlikely_without_peers(tap, report):
    assert report(write_run(tap, traffic(2, 8, 1))).json["leads"] == []


@pytest.mark.parametrize("name", ["smollm", "granite"])
def test_a_pretrained_models_healthy_outputs_are_no_leads(report, name):
    assert report(PRETRAINED / name).json["leads"] == []
