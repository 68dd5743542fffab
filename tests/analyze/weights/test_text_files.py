"""Metrics files and indexes, as people bring them."""

import codecs
import gzip
import json
import math
import struct

import pytest

from tapreport.analyze.weights import text
from tests.analyze.weights import made

LAST = {
    "loss/mean": 1.25,
    "loss/nan_count": 0,
    "optim/grad_norm": 0.5,
    "optim/lr": 1e-05,
    "perf/throughput": 9000.5,
    "perf/peak_memory": 41.5,
    "progress/num_tokens": 81920,
    "progress/num_samples": 320,
}
FORMS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "blank": lambda data: b"\n" + data.replace(b"\n", b"\n \t\n"),
    "no final newline": bytes.rstrip,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "gzip": gzip.compress,
}


def jsonl(changes=None):
    rows = [{"step": 19, "loss/mean": math.nan}]
    rows += [{"step": 20, key: value} for key, value in (LAST | (changes or {})).items() if value != "absent"]
    return "".join(json.dumps(row) + "\n" for row in [*rows, {"step": 21, "optim/lr": math.inf}]).encode()


@pytest.fixture
def folder(tmp_path):
    return made.sharded(tmp_path / "export", made.small_model())


@pytest.fixture
def judge(weights, folder, tmp_path):
    def run(data, step=20):
        (tmp_path / "metrics.jsonl").write_bytes(data)
        return weights("verify", folder, "--metrics", tmp_path / "metrics.jsonl", "--expected-step", step)

    return run


@pytest.mark.parametrize("form", [bytes, *FORMS.values()], ids=["plain", *FORMS])
def test_every_form_gives_the_clean_result(judge, folder, form, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 7)  # so that blocks end within lines, characters and CRLFs
    index = folder / "model.safetensors.index.json"
    index.write_bytes(form(index.read_bytes()))
    outcome = judge(form(jsonl()))
    assert (outcome.code, outcome.findings, outcome.json["terminal_metrics"]) == (0, [], LAST)
    assert outcome.rows["index"] == 6


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("loss/mean", math.inf),
        ("optim/grad_norm", math.nan),
        ("optim/grad_norm", None),
        ("optim/lr", "NaN"),
        ("optim/lr", "absent"),
        ("loss/nan_count", 2),
    ],
)
def test_an_unhealthy_metric(judge, key, value):
    outcome = judge(jsonl({key: value}))
    assert outcome.code == 1 and [key in problem for problem in outcome.json["problems"]] == [True]


def test_a_trainer_need_not_count_its_nans(judge):
    outcome = judge(jsonl({"loss/nan_count": "absent"}))
    assert (outcome.code, outcome.findings) == (0, [])


def test_the_step_must_exist(judge):
    outcome = judge(jsonl(), step=25)
    assert (outcome.code, outcome.kinds) == (1, ["missing_step"]) and "21" in outcome.findings[0]["message"]
    assert judge(b"").kinds == ["missing_step"]


def test_a_resumed_run_replaces_a_steps_rows(judge):
    outcome = judge(jsonl({"loss/mean": math.nan}) + jsonl())
    assert (outcome.code, outcome.kinds) == (0, ["replaced_metric"])


def test_log_lines_and_cut_lines_are_counted_and_named(judge):
    outcome = judge(b"INFO starting \xff\n\n" + jsonl() + b'{"event": "saved"}\n{"step": 22, "loss/me')
    assert (outcome.code, outcome.json["terminal_metrics"]) == (0, LAST)
    assert outcome.findings[0]["message"] == (
        "3 lines skipped in metrics.jsonl: "
        "line 1 (not a JSON object), line 13 (no step) and line 14 (cut short or not JSON)."
    )


def test_a_gzip_that_is_still_being_written(judge):
    assert judge(gzip.compress(jsonl())[:-8]).json["terminal_metrics"] == LAST


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"step,loss\n20,1.0\n", 'no JSON line with a "step"'),
        (lambda: b'\n{"step": [20]}', "line 2: step must be a number"),
        (lambda: b'{"step": 20.5}', "line 1: step is 20.5"),
        (lambda: b'{"step": 20, "loss/mean": {"a": 1}}', "line 1: loss/mean must be a number"),
        (lambda: b'{"step": 1, "x": ' + b"[" * 70 + b"]" * 70 + b"}", "line 1 is nested more than 64 deep"),
        (lambda: b'{"x":' * 100_000, "line 1 is nested more than 64 deep"),
        (lambda: b"\n" + b"x" * (17 << 20), "line 2: longer than 16 MB"),
        (lambda: gzip.compress(b"\n" * (16 << 20)), "unzips to more than the limit"),
        (lambda: b"\x1f\x8b" + bytes(40), "cannot unzip"),
    ],
)
def test_metrics_that_are_refused(judge, make, cause):
    outcome = judge(make())
    assert outcome.code == 2 and "metrics.jsonl" in outcome.err and cause in outcome.err


def test_metrics_usage(weights, folder):
    assert weights("verify", folder, "--expected-step", 3).code == 2
    assert "does not exist" in weights("verify", folder, "--metrics", "nowhere", "--expected-step", 3).err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:60], "line 4: the file is cut short"),
        (lambda data: b"INFO saved\n" + data, "line 1: not JSON"),
        (lambda _: b"[]", "must hold a JSON object"),
        (lambda _: b'{"weight_map": {"w": 3}}', "weight_map"),
        (lambda _: b'{"weight_map": {"w": "../other.safetensors"}}', "not a file within its folder"),
        (lambda _: b"[" * 100_000, "nested"),
    ],
)
def test_indexes_that_are_refused(weights, folder, change, cause):
    index = folder / "model.safetensors.index.json"
    index.write_bytes(change(index.read_bytes()))
    outcome = weights("verify", folder)
    assert outcome.code == 2 and cause in outcome.err


def test_a_gzipped_index_under_its_own_name(weights, folder):
    index = folder / "model.safetensors.index.json"
    index.with_suffix(".json.gz").write_bytes(gzip.compress(index.read_bytes()))
    index.unlink()
    assert weights("verify", folder).rows["index"] == 6


def test_headers_and_pickles_past_the_limits(weights, tmp_path):
    (tmp_path / "w.safetensors").write_bytes(struct.pack("<Q", 1 << 40) + b"{}")
    nested = {"w": made.randn(1)}
    for _ in range(70):
        nested = {"x": nested}
    for path, cause in (
        (tmp_path / "w.safetensors", "the limit is 100 MB"),
        (made.pt(tmp_path / "deep", nested), "nested more than 64 deep"),
        (made.pt(tmp_path / "wide", {"w": made.randn(1).expand(1 << 40)}), "expands w"),
    ):
        outcome = weights("scan", path)
        assert outcome.code == 2 and cause in outcome.err


def test_a_newer_distributed_format(weights, tmp_path):
    metadata = made.distributed(tmp_path / "w", {"w": made.randn(4)}) / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"1.0.0", b"2.0.0"))
    outcome = weights("verify", tmp_path / "w")
    assert outcome.code == 2 and "format 2.0.0" in outcome.err
