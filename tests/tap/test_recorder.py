import errno
import json
import os
import shutil
import time

import pytest
import torch

from tapreport.tap.format.step_range import StepRange
from tapreport.tap.settings import SettingError
from tapreport.tap.writer.folder import prepare_folder
from tests.toy import TWINS, Ask, Toy, header, record, scale


@pytest.fixture
def toy(tap):
    return Toy(tap)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wait_for_step(tap, step):
    deadline = time.monotonic() + 30
    while not any(f'{{"step":{step},' in path.read_text() for path in tap.glob("*.jsonl")):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_header_then_a_line_for_each_step(tap):
    head, *steps = lines(record(tap) / "tap-rank0.jsonl")
    assert (head["format"], head["run"], head["rank"]) == (2, "first", 0)
    assert [step["step"] for step in steps] == list(range(1, 9))
    assert steps[0]["tokens"] == [1, 2, 3, 1, 2, 3, 7, 8]
    assert steps[1]["tokens"] == steps[0]["samples"]["sampled"]
    assert sorted(tap.iterdir()) == [tap / "tap-rank0.jsonl"]  # healthy twins are not dumped


def test_a_step_reaches_the_disk_without_another_step_or_a_close(tap):
    toy = Toy(tap, own_process=True)
    toy.step(TWINS, 1)
    wait_for_step(tap, 1)
    assert len(lines(toy.path)) == 2
    toy.recorder.close()


def test_rows_and_req_limit_fingerprints_but_not_tokens(tap):
    asks = [Ask("keep", tuple(range(10))), Ask("skip", (4, 5))]
    first = lines(record(tap, asks, rows=3, req="keep") / "tap-rank0.jsonl")[1]
    assert [first["positions"][row] for row in first["rows"]] == [7, 8, 9]
    assert len(first["tokens"]) == 12


def test_a_full_disk_loses_steps_and_nothing_else(tap, toy, monkeypatch, report):
    write = os.pwrite

    def half_then_fail(file, data, offset):
        if data.startswith(b'{"step":3,'):
            write(file, data[:100], offset)
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data, offset)

    monkeypatch.setattr(os, "pwrite", half_then_fail)
    toy.run()
    result = report(tap)
    assert (result.code, result.json["steps"]["count"], result.rows["pairs"]) == (3, 7, 9)
    assert "No space left" in result.out
    assert "skipped_lines" not in result.kinds


def test_a_deleted_folder_comes_back(tap, toy, report):
    toy.step(TWINS, 1)
    wait_for_step(tap, 1)
    shutil.rmtree(tap)
    for step in (2, 3):
        toy.step(TWINS, step)
    toy.recorder.close()
    assert report(tap).code == 3
    assert (report(tap, "--steps", "2-").code, report(tap).rows["pairs"]) == (0, 2)


def test_the_budget_holds_and_keeps_the_first_fault(tap, report):
    asks = [Ask("long", steps=150), Ask("sick", (4,), steps=30)]
    record(tap, asks, scale(torch.nan, 20, "sick", "L1.kv"), max_bytes=60_000)
    files = sorted(tap.iterdir())
    assert 30_000 < sum(path.stat().st_size for path in files) <= 60_000
    assert not (tap / "tap-rank0.jsonl").exists()
    assert report(tap).first("kind", "step") == ("nonfinite", 20)
    assert "VLLM_TAP_MAX_MB removed" in report(tap).unchecked
    head = lines(files[-1])[0]
    assert [(live["req"], live["tokens"]) for live in head["live"]] == [("long", [])]
    assert report(files[-1], "--steps", f"{head['first_step']}-").code == 0  # a segment reads alone


def test_a_restart_erases_nothing(tap):
    record(tap, vectors=StepRange(2, 2))
    before = {path.name: path.read_bytes() for path in tap.iterdir()}
    record(tap, head={"run": "second"}, vectors=StepRange(2, 2))
    after = {path.name: path.read_bytes() for path in tap.iterdir()}
    assert after.items() > before.items()
    assert sorted(after.keys() - before.keys()) == ["tap-rank0.00001.jsonl", "vec-rank0-step2.second.pt"]


def dumps(tap):
    loaded = (torch.load(path, weights_only=True) for path in sorted(tap.glob("*.pt")))
    return {dump["extra"]["step"]: [row["req"] for row in dump["rows"]] for dump in loaded}


def test_a_split_is_dumped_once_and_rounding_is_not(tap):
    record(tap, TWINS, scale(1.00001, 2, "two", "L0.kv"), scale(2, 4, "two", "L1.kv"), scale(2, 6, "two", "L1.kv"))
    assert dumps(tap) == {4: ["one", "two"]}


def test_split_dumps_are_limited(tap):
    asks = [Ask(f"{side}{i}", (i,), start=2 * i + 1, steps=2) for i in range(7) for side in "ab"]
    record(tap, asks, *(scale(2, 2 * i + 2, f"b{i}", "L1.kv") for i in range(7)))
    assert list(dumps(tap)) == [2, 4, 6, 8]


def test_tapdump_is_dumped_whatever_the_settings(tap):
    record(tap, [Ask("plain"), Ask("my-tapdump", (5, 6), steps=2)], vectors="off", req="plain")
    assert dumps(tap) == {1: ["my-tapdump"] * 2, 2: ["my-tapdump"]}
    dump = torch.load(tap / "vec-rank0-step1.pt", weights_only=True)
    assert list(dump["cps"]) == [checkpoint.name for checkpoint in header().checkpoints]
    assert {tensor.shape for tensor in dump["cps"].values()} == {(2, 64)}
    assert dump["extra"]["absent"] == {"logits": [0]}


def test_dumps_beyond_the_budget_are_a_note(tap, report):
    record(tap, vectors=StepRange(), max_bytes=120_000)
    assert 0 < len(dumps(tap)) < 8
    assert (report(tap).code, set(report(tap).kinds)) == (0, {"recorder_error"})


def test_the_folder_is_private_and_a_bad_one_is_named(tap):
    assert prepare_folder(tap).stat().st_mode & 0o777 == 0o700
    (tap / "file").touch()
    with pytest.raises(SettingError, match="VLLM_TAP_DIR"):
        prepare_folder(tap / "file")


def test_steps_without_any_fingerprint(tap, report):
    result = report(record(tap, req="nobody"))
    assert (result.findings, result.rows) == ([], {"counters": 29, "positions": 29, "fed": 29, "sampler": 24})
    assert "left 29 rows without fingerprints" in result.unchecked


def test_values_of_a_subclass_reach_the_writer(tap):
    class Revision(str):  # as the hub's library has one
        pass

    Toy(tap, header(engine={"revision": Revision("main")}), own_process=True).run([Ask(Revision("a"))])
    head, first, *_ = lines(tap / "tap-rank0.jsonl")
    assert (head["engine"], first["reqs"]) == ({"revision": "main"}, ["a"])
