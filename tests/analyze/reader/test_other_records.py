import json

import pytest

from tapreport.analyze import checks
from tapreport.analyze.checks.base import Check
from tests.toy import edit_lines, record


@pytest.fixture
def seen(monkeypatch):
    log = []

    class Listener(Check):
        def on_step(self, group):
            log.append(group.step)

        def on_audit(self, rank, record):
            log.append((rank, record.step, record.counts.audited))

        def finish(self):
            log.append("end")

        def coverage(self):
            return []

    monkeypatch.setattr(checks, "CHECKS", [*checks.CHECKS, Listener])
    return log


def insert(path, step, **fields):
    def edit(lines):
        after = next((i for i, line in enumerate(lines) if line.startswith(b'{"step":%d,' % step)), 0)
        return [*lines[: after + 1], json.dumps({**fields, "step": step}).encode() + b"\n", *lines[after + 1 :]]

    edit_lines(path, edit)


def test_a_check_is_given_its_lines_in_order(tap, report, seen):
    record(tap, ranks=2)
    for rank, step in ((0, 0), (0, 3), (1, 3), (1, 8)):
        insert(tap / f"tap-rank{rank}.jsonl", step, audit={"audited": 7})
    assert report(tap).findings == []
    assert seen == [(0, 0, 7), 1, 2, 3, (0, 3, 7), (1, 3, 7), 4, 5, 6, 7, 8, (1, 8, 7), "end"]
    seen.clear()
    report(tap, "--steps", "4-8")
    assert seen == [4, 5, 6, 7, 8, (1, 8, 7), "end"]


def test_a_line_of_an_unknown_kind_is_counted(tap, report):
    insert(record(tap) / "tap-rank0.jsonl", 3, weather={})
    assert (report(tap).code, *report(tap).first("kind", "evidence")) == (0, "skipped_lines", {"lines": 1})


def test_a_line_of_the_wrong_shape_is_named(tap, report, seen):
    insert(record(tap) / "tap-rank0.jsonl", 0, audit={"audited": "many"})
    result = report(tap)
    assert result.code == 2
    assert "tap-rank0.jsonl, line 2: the record has the wrong shape" in result.err
    assert "Expected `int`, got `str` - at `$.audit.audited`" in result.err
