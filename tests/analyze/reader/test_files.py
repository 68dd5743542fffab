import gzip
import json
from pathlib import Path

import pytest
import torch

from tests.toy import TWINS, Toy, edit_lines, header, record, scale

SPLIT = scale(3, 4, "two", "L1.kv")


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: [line.replace(b"\n", b"\r\n") for line in lines],
        lambda lines: [b"\xef\xbb\xbf", *lines],
        lambda lines: [line + b"\n" for line in lines],
        lambda lines: [*lines[:-1], lines[-1].rstrip()],
        lambda lines: [json.dumps(json.loads(line) | {"later": 1}, sort_keys=True).encode() + b"\n" for line in lines],
    ],
    ids=["crlf", "bom", "blank lines", "no last newline", "reformatted with a new key"],
)
def test_a_resaved_file_gives_the_same_report(tap, report, edit):
    expected = report(record(tap, TWINS, SPLIT)).json
    edit_lines(tap / "tap-rank0.jsonl", edit)
    assert report(tap).json == expected


def test_gzip_a_single_file_and_subfolders(tap, report):
    expected = report(record(tap, TWINS, SPLIT, vectors="off")).json
    plain, packed = tap / "tap-rank0.jsonl", tap / "host-a" / "tap-rank0.jsonl.gz"
    packed.parent.mkdir()
    packed.write_bytes(gzip.compress(plain.read_bytes()))
    assert report(plain).json == expected
    plain.unlink()
    assert report(tap).json == expected


def test_log_lines_are_counted(tap, report):
    edit_lines(record(tap) / "tap-rank0.jsonl", lambda lines: [*lines[:2], b"INFO started\n", *lines[2:]])
    assert (report(tap).code, *report(tap).first("kind", "evidence")) == (0, "skipped_lines", {"lines": 1})


def test_a_damaged_last_record_is_missing_evidence(tap, report):
    edit_lines(record(tap) / "tap-rank0.jsonl", lambda lines: [*lines[:-1], lines[-1][:50] + b"\n"])
    assert report(tap).code == 3
    assert "tap-rank0.jsonl, from line 9" in report(tap).findings[0]["message"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"format":2', b'"format":3', "format 3"),
        (b'"dtype"', b'"type"', "line 1: the header is damaged: Object missing required field `dtype`"),
        (b'"rank":0', b'"rank":"x"', "line 1: the header is damaged"),
        (b'"counts":[1,1,1]', b'"counts":[1,1]', "line 3: the record has the wrong shape"),
        (b'"rows":[0,1,2],', b'"rows":[0,1,9],', "line 3: the record has the wrong shape"),
        (b'"sketch":"', b'"sketch":"AAAA', "line 2: the record has the wrong shape"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused(tap, report, old, new, cause):
    edit_lines(record(tap) / "tap-rank0.jsonl", lambda lines: [line.replace(old, new) for line in lines])
    result = report(tap)
    assert (result.code, result.json["verdict"]) == (2, "inconclusive")
    assert cause in result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize(("content", "code"), [(b"", 3), (b"not json\n", 2), (b"\x00\xff\xfe", 2)])
def test_empty_and_unparsable_files_are_never_clean(tap, report, content, code):
    tap.mkdir()
    for rank in (0, 1):
        (tap / f"tap-rank{rank}.jsonl").write_bytes(content)
    assert report(tap).code == code
    (tap / "tap-rank0.jsonl").unlink()
    Toy(tap, header(0, 2)).run()
    assert report(tap).code == 3


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda lines: [line.replace(b"\n", b"\r") for line in lines], "lone CR"),
        (lambda lines: [json.dumps(list(map(json.loads, lines))).encode()], "one JSON array"),
        (lambda lines: [json.dumps(json.loads(line), indent=2).encode() for line in lines], "spread over lines"),
        (lambda lines: [gzip.compress(gzip.compress(b"".join(lines)))], "gzipped twice"),
        (lambda lines: [lines[0][:60]], "line 1 is a header that is cut short"),
        (lambda lines: [b"error: no such pod\n"], "it starts with 'error: no such pod'"),
    ],
)
def test_a_file_with_no_record_is_told_why(tap, report, edit, cause):
    edit_lines(record(tap, ranks=2) / "tap-rank1.jsonl", edit)
    beside_others, alone = report(tap), report(tap / "tap-rank1.jsonl")
    assert (beside_others.code, alone.code) == (3, 2)
    assert cause in beside_others.out and cause in alone.err and "tap-rank1.jsonl" in alone.err


def test_an_idle_server_is_inconclusive(tap, cli):
    Toy(tap).recorder.close()
    assert cli(tap).code == 3
    assert cli(tap).out.startswith("INCONCLUSIVE  nothing to check")


def test_the_latest_run_is_reported_and_the_others_listed(tap, cli, report):
    record(tap, TWINS, SPLIT, ranks=2)
    record(tap, ranks=2, head={"run": "second", "started": 2.0})
    assert (report(tap).code, [run["id"] for run in report(tap).json["other_runs"]]) == (0, ["first"])
    assert "--run first" in cli(tap).out
    assert report(tap, "--run", "first").code == 1
    assert (cli(tap, "--run", "third").code, "first and second" in cli(tap, "--run", "third").err) == (2, True)


@pytest.mark.parametrize(("per_host", "later", "code"), [(False, 1, 3), (True, 1, 0), (True, 9000, 3)])
def test_ranks_are_joined_only_when_they_are_one_launch(tap, report, per_host, later, code):
    for rank in (0, 1):
        Toy(tap, header(rank, 2, run=f"host{rank}", started=1.0 + rank * later, run_is_per_host=per_host)).run()
    assert report(tap).code == code


def test_the_stored_tap_of_format_1_opens_whole(report):
    folder = Path(__file__).parents[3] / "fixtures" / "taps" / "format1"
    result = report(folder)
    assert result.first("kind", "step", "checkpoint", "last_good") == ("pair_split", 4, "L13.kv", "L12.kv")
    assert result.rows.items() >= {"pairs": 8, "counters": 18, "nonfinite": 18, "sampler": 10}.items()
    dump = folder / "vec-rank0-step4.pt"
    assert len(torch.load(dump, weights_only=True)["cps"]) == 32
    assert report("compare", dump, dump, "--pos", 7).first("checkpoint") == ("L13.kv",)


def test_the_readme_shows_that_taps_real_report(cli):
    root = Path(__file__).parents[3]
    top = cli(root / "fixtures" / "taps" / "format1").out.partition("  Their outputs")[
        0
    ]  # the rest needs the tokenizer
    assert top.count("\n") > 3
    assert top in (root / "README.md").read_text()
