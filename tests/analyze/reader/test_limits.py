import gzip
import json
import lzma

import pytest

from tapreport.analyze.reader import lines
from tests import glm53
from tests.toy import TWINS, edit_lines, record, scale


def refusal(result):
    assert (result.code, "Traceback" in result.err) == (2, False)
    return result.err


@pytest.mark.parametrize(
    ("start", "limit"), [(b"", "LONGEST_OTHER"), (b'{"step":9,', "LONGEST_STEP"), (b'{"header":', "LONGEST_HEADER")]
)
def test_a_line_past_its_limit(tap, report, monkeypatch, start, limit):
    monkeypatch.setattr(lines, limit, 5 << 20)
    edit_lines(record(tap) / "tap-rank0.jsonl", lambda old: [*old, start + b"x" * (6 << 20) + b"\n"])
    assert "tap-rank0.jsonl, line 10: it is longer than the limit of 5 MB" in refusal(report(tap))


def test_a_huge_file_of_zeros_is_not_read_to_its_end(tap, report):
    tap.mkdir()
    with (tap / "tap-rank0.jsonl").open("wb") as file:
        file.truncate(1 << 40)
    assert "line 1: it is longer than the limit of 64 MB" in refusal(report(tap))


@pytest.mark.parametrize("filler", [b"0", b" " * 999 + b"\n"])
def test_a_gzip_bomb(tap, report, filler):
    plain = record(tap) / "tap-rank0.jsonl"
    bomb = gzip.compress(filler * ((16 << 20) // len(filler))) * 100
    plain.write_bytes(gzip.compress(plain.read_bytes()) + bomb)
    assert "expands to over 100 times its size" in refusal(report(tap))


@pytest.mark.parametrize(("number", "depth"), [(1, 65), (1, 100_000), (3, 100_000)])
@pytest.mark.parametrize("write", [record, glm53.write])
def test_deep_nesting(tap, report, write, number, depth):
    def nest(old):
        old[number - 1] = old[number - 1].replace(b",", b',"more":' + b"[" * depth + b"]" * depth + b",", 1)
        return old

    edit_lines(write(tap) / "tap-rank0.jsonl", nest)
    assert f"tap-rank0.jsonl, line {number}: " in refusal(report(tap))
    assert "deeper than the limit" in report(tap).err


def test_other_containers_and_encodings_are_named(tap, tmp_path, report):
    plain = record(tap) / "tap-rank0.jsonl"
    (tmp_path / "tap.xz").write_bytes(lzma.compress(plain.read_bytes()))
    (tmp_path / "wide").write_text(plain.read_text(), "utf-16")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(plain.read_bytes())[:-100])
    for name, cause in {"tap.xz": "compressed", "wide": "UTF-16", "cut.gz": "cut short"}.items():
        assert f"{name} is " in refusal(report(tmp_path / name))
        assert cause in report(tmp_path / name).err


def test_damaged_sketches_are_named_when_they_are_needed(tap, report):
    def inject(old):
        head, mark, sketches = old[4].partition(b'"sketch":"')
        return [*old[:4], head + mark + b"!" + sketches[1:], *old[5:]]

    edit_lines(record(tap, TWINS, scale(3, 4, "two", "L1.kv")) / "tap-rank0.jsonl", inject)
    assert "tap-rank0.jsonl, line 5: its sketches are damaged" in refusal(report(tap))


@pytest.mark.parametrize("line", [{"step": "7", "rows": []}, {"step": 7, "rows": 3}, {"step": 7, "rows": [{"req": 1}]}])
def test_a_glm53_record_of_the_wrong_shape(tap, report, line):
    edit_lines(glm53.write(tap) / "tap-rank1.jsonl", lambda old: [*old, json.dumps(line).encode() + b"\n"])
    assert "tap-rank1.jsonl, line 8: the record has the wrong shape" in refusal(report(tap))
