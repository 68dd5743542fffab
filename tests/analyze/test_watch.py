import json
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from functools import partial

import pytest

from tapreport.analyze.result.finding import Verdict
from tapreport.analyze.watch import folder_watch, live_checks, run_watch
from tapreport.analyze.watch.folder_watch import FolderWatch
from tapreport.tap.format.records import Coordinates
from tests.analyze.reader.test_archives import FORMAT1
from tests.toy import TWINS, Ask, Toy, edit_lines, header, record, scale

NAN = partial(scale, float("nan"))
LEVELS = pytest.mark.parametrize("output", ["fingerprints", "journal"])
LONG = (Ask("one", steps=120), Ask("two", steps=120), Ask("again", start=100, steps=20))


class Watched:
    def __init__(self, folder):
        self.findings, self.begun = [], []
        self.watch = FolderWatch(
            folder, lambda run, finding: self.findings.append(finding), lambda *a: self.begun.append(a)
        )

    def poll(self):
        """What decides a verdict so far. It looks at the folder twice, as it does by itself within a second."""
        for _ in range(2):
            self.watch._catalog.look_again()
            while self.watch.poll():
                pass
        return [(each.kind, each.step, each.req) for each in self.findings if each.decides]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(live_checks, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(live_checks, "_REST", 0)
    monkeypatch.setattr(run_watch, "_SCOUT_AFTER", 0)


def serve(toys, asks, steps, each=lambda: None):
    for step in steps:
        for toy in toys:
            toy.step(asks, step)
            toy.recorder.drain()
            each()


@pytest.mark.parametrize("name", ["", "-healthy", "-ledger", "-states", "-drafts", "-pipeline"])
def test_it_finds_what_the_report_finds_in_files_that_grow_in_pieces(tap, report, name):
    source, watched = FORMAT1.with_name(f"format1{name}"), Watched(tap)
    assert watched.poll() == []
    tap.mkdir()
    for path in sorted(source.glob("*.jsonl"), key=lambda path: (path.name[:9], len(path.name), path.name)):
        data = path.read_bytes()
        for start in range(0, len(data), 1500):
            with (tap / path.name).open("ab") as file:
                file.write(data[start : start + 1500])
            watched.poll()
    expected = report(source)
    assert sorted(watched.poll()) == sorted((f["kind"], f["step"], f["req"]) for f in expected.faults)
    assert (watched.watch.verdict, watched.watch.totals.steps) == (expected.code, expected.json["steps"]["count"])


@pytest.mark.parametrize(("output", "budget"), [("fingerprints", 150_000), ("journal", 40_000)])
@pytest.mark.parametrize("polls_every", [1, 30])
def test_it_follows_rolls_thinning_and_deletion(tap, output, budget, polls_every):
    watched = Watched(tap)
    watched.poll()
    toy = Toy(tap, tampers=[NAN(115, "one", "L1.kv")], output=output, max_bytes=budget)
    for start in range(1, 121, polls_every):
        serve([toy], LONG, range(start, min(start + polls_every, 121)))
        found = watched.poll()
    assert not (tap / "tap-rank0.jsonl").exists()
    assert ("nonfinite", 115, "one") in found
    assert [each for each in found if each[1] != 115] == []
    assert (watched.watch.totals.steps, watched.watch.totals.dropped_steps) == (120, 0)


@LEVELS
def test_a_rank_that_is_ahead_is_no_alarm_and_hides_nothing(tap, output):
    def move_slot(step, rank, rows, tensors):
        if (step, rank) == (8, 1):
            tensors["slots0"][rows["two"]] += 1

    watched, tampers = Watched(tap), [NAN(6, "other", "L1.kv", rank=0), move_slot]
    watched.poll()
    ahead = Toy(tap, header(0, 2), tampers, output=output)
    serve([ahead], TWINS, range(1, 6))
    assert (watched.poll(), watched.watch.totals.steps, watched.watch.lag_seconds > 0) == ([], 0, True)
    serve([ahead], TWINS, range(6, 9))
    assert watched.poll() == [("nonfinite", 6, "other")]
    serve([Toy(tap, header(1, 2), tampers, output=output)], TWINS, range(1, 9))
    assert watched.poll() == [("nonfinite", 6, "other"), ("rank_slots", 8, "two")]
    assert (watched.watch.totals.steps, watched.watch.lag_seconds) == (8, 0)


def test_levels_that_change_a_step_apart_are_no_alarm(tap, cli):
    watched = Watched(tap)
    watched.poll()
    toys = [Toy(tap, header(rank, 2), [NAN(19, "one", "L1.kv")], own_process=True) for rank in range(2)]
    for turn, level in enumerate(["guard", "off", "light", "off", "guard"]):
        early, late, first = toys[turn % 2], toys[1 - turn % 2], 3 * turn + 1
        serve([early], LONG, range(first, first + 2), watched.poll)
        serve([late], LONG, range(first, first + 3), watched.poll)
        assert cli("set", tap, "--level", level).code == 0
        time.sleep(0.05)
        serve([early], LONG, [first + 2], watched.poll)
    serve(toys, LONG, range(16, 20), watched.poll)
    for toy in toys:
        toy.recorder.close()
    assert (watched.poll(), watched.watch.totals.dropped_steps) == ([("nonfinite", 19, "one")], 0)


def test_a_rank_that_never_comes_is_missing(tap, monkeypatch):
    monkeypatch.setattr(run_watch, "_PATIENCE", 0)
    (record(tap, ranks=2) / "tap-rank1.jsonl").unlink()
    watched = Watched(tap)
    assert (watched.poll(), watched.watch.verdict) == ([("missing_rank", None, None)], Verdict.INCONCLUSIVE)


@LEVELS
def test_twins_that_split_in_the_last_step_before_a_pause(tap, output):
    watched, toy = Watched(tap), Toy(tap, tampers=[scale(3, 4, "two", "L1.kv")], output=output)
    serve([toy], TWINS, range(1, 5), watched.poll)
    assert [each[:2] for each in watched.poll()] == [("pair_split", 4)]


def test_twins_on_two_replicas(tap):
    def as_on_rank_0(step, rank, rows, tensors):
        for layer in range(3):
            tensors[f"L{layer}.kv"] -= 1

    for dp, tampers in enumerate([(), [as_on_rank_0, scale(3, 4, "r1", "L1.kv")]]):
        head = header(dp, coords=Coordinates(0, 0, dp), sizes=Coordinates(1, 1, 2))
        Toy(tap, head, tampers).run([Ask(f"r{dp}")])
    assert [each[:2] for each in Watched(tap).poll()] == [("pair_split", 4)]


def test_restarts_and_a_folder_that_is_deleted(tap, monkeypatch):
    monkeypatch.setattr(folder_watch, "_RETIRE_SECONDS", 0)
    record(tap, TWINS, NAN(2, "other", "L1.kv"), head={"run": "history"})
    record(tap, head={"run": "running", "started": 2.0})
    watched = Watched(tap)
    assert watched.poll() == []
    record(tap, TWINS, NAN(3, "other", "L1.kv"), head={"run": "restarted", "started": 3.0})
    assert watched.poll() == [("nonfinite", 3, "other")]
    shutil.rmtree(tap)
    watched.poll()
    record(tap, TWINS, NAN(3, "other", "L1.kv"), head={"run": "afresh", "started": 4.0})
    assert watched.poll() == [("nonfinite", 3, "other")] * 2
    assert [run.id for run, _ in watched.begun] == ["running", "restarted", "afresh"]
    assert (watched.watch.totals.steps, list(watched.watch._watches)) == (24, ["afresh"])


def test_a_long_history_is_left_to_the_report(tap, monkeypatch):
    monkeypatch.setattr(run_watch, "_MOST_BACKLOG", 1)
    watched = Watched(record(tap, LONG, NAN(2, "two", "L1.kv"), max_bytes=400_000))
    assert (watched.poll(), watched.watch.totals.steps) == ([], 121 - watched.begun[0][1])


def test_checks_that_start_afresh_raise_no_alarm(tap, monkeypatch):
    monkeypatch.setattr(live_checks, "_MOST_STEPS", 7)
    assert Watched(record(tap, LONG, NAN(120, "two", "L2.kv"), ranks=2)).poll()[0][:2] == ("nonfinite", 120)


def test_damage_is_reported_and_the_watch_goes_on(tap):
    record(tap, TWINS, NAN(8, "other", "L1.kv"))
    bad = b'{"step":4,"reqs":7}\n'
    edit_lines(tap / "tap-rank0.jsonl", lambda lines: [*lines[:3], lines[3][:50] + b"\n", bad, *lines[5:]])
    (tap / "tap-rank9.jsonl").write_text('{"header":true,"format":99}\n')
    watched = Watched(tap)
    kinds = {each[0] for each in watched.poll()}
    assert (kinds, watched.watch.totals.dropped_steps) == (
        {"skipped_lines", "missing_steps", "nonfinite", "unusable_file"},
        2,
    )


def test_the_command(tap, tmp_path):
    command = [sys.executable, "-m", "tapreport.analyze", "watch", tap, "--json", "--metrics-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/metrics", process.stderr.readline())[0]
            record(tap, TWINS, NAN(8, "other", "L1.kv"))
            finding = json.loads(process.stdout.readline())
            time.sleep(0.5)
            metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(), finding["kind"], finding["run"], finding["time"] > 1e9) == (
            1,
            "nonfinite",
            "first",
            True,
        )
    for line in (
        'findings_total{kind="nonfinite",severity="fault"} 1',
        "steps_total 8",
        "dropped_steps_total 0",
        "lag_seconds 0",
    ):
        assert f"\ntapreport_{line}.0\n" in metrics


def test_bad_usage(tap, cli):
    file = record(tap) / "tap-rank0.jsonl"
    for args, cause in [((file,), "not a folder"), ((tap, "--metrics-host", "127.0.0.1"), "needs --metrics-port")]:
        result = cli("watch", *args)
        assert (result.code, cause in result.err) == (2, True)
