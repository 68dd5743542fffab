"""A long run is judged in parts."""

import tracemalloc

import pytest

from tapreport.analyze.diff import parts
from tests.toy import Ask, record, scale


def asks(count):
    return [Ask(f"r{n}", (n, 1, 2), start=1 + n // 2, steps=6) for n in range(count)]


@pytest.mark.parametrize("tampers", [(), (scale(3, 11, "r17", "L1.mlp.out"), scale(3, 15, "r20", "L0.kv"))])
def test_parts_give_what_the_whole_gives(tmp_path, report, monkeypatch, tampers):
    runs = record(tmp_path / "good", asks(22)), record(tmp_path / "bad", asks(24), *tampers)
    whole = report("diff", *runs)
    monkeypatch.setattr(parts, "_MOST_ROWS", 40)
    cut = report("diff", *runs)
    assert (whole.code, "judged in 5 parts" in cut.json["checks"][0]["detail"]) == (int(bool(tampers)), True)
    assert (cut.code, cut.rows, cut.unchecked) == (whole.code, whole.rows, whole.unchecked)
    assert cut.json["logprobs"] == whole.json["logprobs"]
    keys = "kind", "req", "pos", "step", "checkpoint", "time"
    assert [[f[key] for key in keys] for f in cut.findings] == [[f[key] for key in keys] for f in whole.findings]
    assert all(finding["time"] for finding in cut.findings)


def test_a_guard_tap_has_no_rows_to_compare(tap, cli):
    result = cli("diff", record(tap, output="journal"), tap)
    assert (result.code, "record both runs at `light`" in result.out) == (3, True)


def test_memory_is_that_of_a_part(tmp_path, cli, monkeypatch):
    tap, peaks = record(tmp_path / "tap", asks(200)), []
    cli("diff", tap, tap, "--steps", "1-3")  # imports
    monkeypatch.setattr("tapreport.analyze.diff.measure._CELLS_AT_ONCE", 1000)
    for rows in (100, 10_000):
        monkeypatch.setattr(parts, "_MOST_ROWS", rows)
        tracemalloc.start()
        assert cli("diff", tap, tap).code == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < peaks[1] * 0.75
