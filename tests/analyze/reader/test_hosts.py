"""Rank files as they arrive from several hosts."""

import gzip
import shutil

import pytest

from tests import glm53
from tests.toy import TWINS, Ask, edit_lines, record, scale


def own(tap):
    return record(tap, TWINS, scale(3, 4, "other", "L1.mlp.out", rank=2), ranks=4, vectors="off")


def theirs(tap):
    return glm53.write(tap, ("fed", "cmpl-c"), 7)


@pytest.mark.parametrize("write", [own, theirs])
@pytest.mark.parametrize(
    "names",
    [
        ("a/{}", "a/{}", "b/{}", "b/{}"),
        ("a/data/vllm-tap/{}", "b/vllm-tap/{}", "c/{}.gz", "d/{}"),
        ("{}", "{}", "worker/{}", "worker/{}"),
        ("node1-{}", "node1-{}", "{}.1", "{}.gz"),
    ],
    ids=["subfolders", "nested", "one host at the top", "renamed"],
)
def test_any_layout_gives_the_same_report(tap, report, write, names):
    expected = report(write(tap)).json
    assert expected["findings"][0]["rank"] == 2
    for path, name in zip(sorted(tap.iterdir()), names, strict=True):
        content, target = path.read_bytes(), tap / name.format(path.name)
        path.unlink()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    (tap / "._tap-rank0.jsonl").write_bytes(b"\0\5\26\7")
    (tap / "loop").symlink_to(tap)
    assert report(tap).json == expected


@pytest.mark.parametrize("write", [own, theirs])
def test_of_two_copies_the_fuller_is_read(tap, report, write):
    expected = report(write(tap)).json
    path = tap / "tap-rank2.jsonl"
    (tap / "tap-rank2 (1).jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    edit_lines(path, lambda lines: lines[:3])
    assert report(tap).json == expected


def test_a_later_run_in_a_subfolder_is_listed_and_not_read(tap, report):
    own(tap)
    record(tap / "retry", head={"run": "second", "started": 9.0})
    assert (report(tap).code, report(tap).json["other_runs"][0]["id"], report(tap, "--run", "second").code) == (
        1,
        "second",
        0,
    )


def test_ranks_of_different_runs_are_not_compared(tap, tmp_path, report):
    record(tap, ranks=2)
    other = record(tmp_path / "other", [Ask("else")], ranks=2, head={"run": "second", "started": 9.0})
    shutil.copy(other / "tap-rank1.jsonl", tap)
    assert (report(tap).code, *report(tap).first("kind", "rank")) == (3, "missing_rank", 0)
    assert "tap-rank0.jsonl is of another run, first" in report(tap).findings[0]["message"]


@pytest.mark.parametrize(("later", "prefix", "code"), [(200, b"cmpl", 0), (90_000, b"cmpl", 3), (0, b"chat", 3)])
def test_glm53_runs_are_told_apart_by_requests_and_time(tap, report, later, prefix, code):
    glm53.write(tap, ranks=(0, 1, 2))
    glm53.write(tap, ranks=(3,), later=later)
    edit_lines(tap / "tap-rank3.jsonl", lambda lines: [line.replace(b"cmpl", prefix) for line in lines])
    assert (report(tap).code, "is of another run" in report(tap).out) == (code, bool(code))


def test_files_joined_with_cat(tap, tmp_path, report):
    expected = report(own(tap)).json
    (tmp_path / "all.jsonl").write_bytes(b"".join(path.read_bytes() for path in sorted(tap.iterdir())))
    assert report(tmp_path / "all.jsonl").json == expected
