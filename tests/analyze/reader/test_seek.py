import io
import json
from pathlib import Path

import pytest

from bench.synthetic import Shape, write_tap
from tapreport.analyze.checks import run as report_module
from tapreport.tap.writer import segments as folder
from tests import glm53

SHAPE = Shape(steps=600, ranks=2, layers=8, requests=4)


@pytest.fixture
def segmented(tap, monkeypatch):
    monkeypatch.setattr(folder, "_SEGMENT_BYTES", 2 << 20)
    write_tap(tap, SHAPE)
    return tap


@pytest.fixture
def bytes_read(monkeypatch):
    sizes = []

    class Counting(io.FileIO):
        def readinto(self, buffer):
            sizes.append(super().readinto(buffer))
            return sizes[-1]

    monkeypatch.setattr(io, "FileIO", Counting)
    return sizes


def size(tap):
    return sum(path.stat().st_size for path in tap.iterdir())


def test_steps_seeks_in_our_format(segmented, report, bytes_read):
    result = report(segmented, "--steps", "230-250")
    assert 0 < sum(bytes_read) < size(segmented) / 8
    assert result.first("step", "checkpoint") == (SHAPE.split_step, SHAPE.split_checkpoint)
    assert result.json["steps"] == {"first": 230, "last": 250, "count": 21}
    assert "--steps left steps 1-229 and those after step 250 unchecked" in result.unchecked


def test_steps_seeks_in_the_last_glm53_run(tap, report, bytes_read):
    tap.mkdir()
    with (tap / "tap-rank0.jsonl").open("w") as file:
        for run, steps in enumerate((700, 2000)):
            print(json.dumps({"header": True, "pid": run}), file=file)
            for step in range(1, steps + 1):
                events = {"host_dev_mismatch": ["cmpl-a"]} if (run, step) == (1, 510) else {}
                print(json.dumps(glm53.healthy(step, 0) | events | {"pad": "x" * 20_000}), file=file)
    result = report(tap, "--steps", "500-520")
    assert 0 < sum(bytes_read) < size(tap) / 5
    assert (result.json["run"]["id"], result.json["steps"]["count"], result.first("step")) == ("2", 21, (510,))
    assert "steps 1-499" in result.unchecked


def test_segments_joined_with_cat(segmented, report):
    expected = report(segmented).json
    first, *later = sorted(segmented.glob("tap-rank0*"), key=lambda path: (len(path.name), path.name))
    first.write_bytes(b"".join(map(Path.read_bytes, (first, *later))))
    assert report(segmented).json == expected
    for path in later:
        path.unlink()
    assert report(segmented).json == expected


def test_a_segment_that_the_budget_removes_meanwhile_is_missing_evidence(segmented, report, monkeypatch):
    def open_then_remove(*args, open_tap=report_module.open_tap):
        found = open_tap(*args)
        (segmented / "tap-rank1.00001.jsonl").unlink()
        return found

    monkeypatch.setattr(report_module, "open_tap", open_then_remove)
    result = report(segmented, "--steps", "-239")
    assert (result.code, *result.first("kind", "rank")) == (3, "missing_steps", 1)
