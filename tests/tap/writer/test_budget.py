"""What the disk budget keeps, and what a full disk costs."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.toy import Ask, Toy, record, scale


def size_of(tap):
    return sum(path.stat().st_size for path in tap.iterdir())


def run(toy, asks, steps, each=lambda step: None):
    for step in range(1, steps + 1):
        each(step)
        toy.step(asks, step)
    toy.recorder.close()


def test_old_segments_are_thinned_before_any_is_deleted(tap, report):
    asks, sizes = [Ask("long", steps=300)], []
    run(Toy(tap, max_bytes=200_000), asks, 300, lambda step: sizes.append(size_of(tap)))
    assert 150_000 < max(sizes) <= 200_000
    result = report(tap)
    assert (result.code, result.json["steps"]["count"], len(result.json["tokens"][0]["tokens"])) == (0, 300, 300)
    assert "kept only as a journal" in result.unchecked
    assert "removed" not in result.unchecked
    assert [path.name for path in tap.glob(".*")] == []


def test_a_folder_that_was_copied_while_it_was_thinned_has_each_step_once(tap, tmp_path, report):
    def copy(step):
        if step == 60:
            shutil.copytree(tap, tmp_path / "copy")

    run(Toy(tap, max_bytes=200_000), [Ask("long", steps=300)], 300, copy)
    shutil.copytree(tap, tmp_path / "copy", dirs_exist_ok=True)
    result = report(tmp_path / "copy")
    assert (result.code, result.findings, result.json["steps"]["count"]) == (0, [], 300)


@pytest.mark.parametrize("output", ["fingerprints", "journal"])
def test_each_distinct_fault_outlives_the_budget_and_a_flood_of_repeats(tap, report, output):
    places = {"first": (10, "L1.kv"), "second": (300, "L2.kv"), "third": (500, "L0.mlp.out")}
    places |= {f"repeat{n}": (20 + 12 * n, "L1.kv") for n in range(50)}
    asks = [
        Ask("long", steps=1200),
        *(Ask(req, (n,), step - 1, 3) for n, (req, (step, _)) in enumerate(places.items())),
    ]
    tampers = [scale(torch.nan, step, req, name) for req, (step, name) in places.items()]
    record(tap, asks, *tampers, max_bytes=150_000, output=output)
    result = report(tap)
    found = {each["req"]: (each["step"], each["checkpoint"]) for each in result.faults}
    assert found.items() >= {req: places[req] for req in ("first", "second", "third")}.items()
    assert ("VLLM_TAP_MAX_MB removed steps 1-" in result.unchecked, "missing_steps" in result.kinds) == (True, False)
    assert size_of(tap) <= 150_000
    assert sum(path.stat().st_size for path in tap.glob("*.step*")) <= 150_000 / 4
    heads = [json.loads(path.read_text().partition("\n")[0]) for path in tap.glob("*.step*")]
    assert [0] in [live["tokens"][:1] for head in heads for live in head["live"] if live["req"] == "first"]


def test_requests_with_tapdump_keep_their_fingerprints_and_push_out_no_fault(tap, report):
    asks = [Ask("sick", steps=3), Ask("tapdump-a", (4,), 5, 400), Ask("tapdump-b", (4,), 400, 5)]
    record(tap, asks, scale(torch.nan, 2, "sick", "L1.kv"), max_bytes=100_000, output="journal")
    assert report(tap).first("kind", "step") == ("nonfinite", 2)
    assert "only as a journal" not in report(tap, "--steps", "403-").unchecked


@pytest.fixture
def disk(tap, monkeypatch):
    """It has `size` bytes, and cuts a write short where they end."""
    disk, write = SimpleNamespace(size=0), os.pwrite

    def limited(fd, data, offset):
        if (room := disk.size - size_of(tap) + os.fstat(fd).st_size - offset) <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data[:room], offset)

    monkeypatch.setattr(os, "pwrite", limited)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=max(disk.size - size_of(tap), 0)))
    return disk


@pytest.mark.parametrize("output", ["fingerprints", "journal"])
def test_a_disk_that_is_smaller_than_the_budget_loses_the_oldest_steps(tap, disk, report, output):
    disk.size = 220_000
    record(tap, [Ask("long", steps=1200)], output=output)
    result = report(tap)
    assert (result.code, result.findings, result.json["steps"]["last"]) == (0, [], 1200)
    assert "removed steps 1-" in result.unchecked


@pytest.mark.parametrize("when", range(8, 20))
def test_a_disk_that_someone_else_fills_is_never_clean_and_keeps_the_old_steps(tap, disk, report, when):
    def fill(step):  # at some of these steps a segment rolls
        disk.size = 1 << 30 if step < when else 0

    disk.size = 1 << 30
    run(Toy(tap, max_bytes=60_000), [Ask("long", steps=40)], 40, fill)
    result = report(tap)
    assert (result.code, result.faults) == (3, [])
    assert result.json["steps"]["count"] >= when - 8


def test_a_later_run_is_not_blamed_for_an_earlier_ones_full_disk(tap, disk, report):
    disk.size = 5000
    record(tap)
    disk.size = 1 << 30
    record(tap, head={"run": "second", "started": 2.0})
    assert (report(tap).code, report(tap, "--run", "first").code) == (0, 3)
