"""Finding a request by its text and its time."""

import time
from datetime import UTC, datetime

import pytest

from tapreport.analyze.checks import search
from tapreport.analyze.reader.time_window import TimeWindow
from tapreport.tap.format.records import Coordinates
from tests.analyze.made import NOON, Served, write_run, write_tokenizer
from tests.toy import TWINS, record, scale

DAY = 86_400


@pytest.fixture
def words(tmp_path):
    return write_tokenizer(tmp_path / "model")


@pytest.fixture
def day(tap, tmp_path, words):
    """Yesterday's run, in which req-10 was fed a wrong token at step 12, and today's."""
    settings = {"cached": 4, "sampling": {"temperature": 0.7, "seed": None}}
    served = [
        Served("req-1", words("The capital of\n  France?"), words(" It is Paris, of course."), **settings),
        Served("req-10", words("Say héllo 你好"), words(" hé<|tool|>llo to you and to all"), 5, misfed_at=12),
        Served("late", words("x" * 510 + "needle in a long prompt" + "y" * 700), words(" I found it at last"), 25),
    ]
    model = str(tmp_path / "model")
    write_run(tap, served, segment_steps=7, run="old", model=model, host="gpu-7")
    today = [Served("new", words("And Italy?"), words(" It is Rome."))]
    return write_run(tap, today, NOON + DAY, "tap-rank0.00100.jsonl", run="new", model=model)


def found(result):
    return [(each["run"], each["req"]) for each in result.json["matches"]]


@pytest.mark.parametrize(
    ("text", "req", "code"),
    [
        ("Paris", "req-1", 0),  # req-10's id contains this one's, and its fault is not this one's
        ("of France", "req-1", 0),
        ("France? It", "req-1", 0),
        ("你好", "req-10", 1),
        ("he\u0301llo to", "req-10", 1),
        ("hé<|tool|>", "req-10", 1),
        ("needle in a", "late", 0),
    ],
)
def test_text_finds_a_request_in_an_earlier_run(day, report, text, req, code):
    result = report(day, "--text", text)
    assert (result.code, found(result), [each["req"] for each in result.json["tokens"]]) == (
        code,
        [("old", req)],
        [req],
    )
    assert "--text left out" in result.unchecked


def test_text_in_several_runs(day, report, cli):
    assert found(report(day, "--text", "It is", "--run", "all")) == [("new", "new"), ("old", "req-1")]
    assert found(report(day, "--text", "It is", "--run", "old")) == [("old", "req-1")]
    assert found(report(day, "--text", "It is", "--req", "req")) == [("old", "req-1")]
    assert "(req-1)" in cli(day, "--text", "It is").out


def test_text_that_is_not_there_is_not_clean(day, tmp_path, words, report, monkeypatch):
    for flags, cause in [
        (("--text", "paris"), "case matters"),
        (("--text", " "), "empty"),
        (("--text", "Paris", "--since", NOON + 30), "no request"),
        (("--text", "Paris", "--run", "new"), "no request"),
    ]:
        result = report(day, *flags)
        assert (result.code, cause in result.err) == (2, True)
    write_run(day, [Served("other", [1], [2])], NOON - DAY, "tap-rank0.00200.jsonl", run="unspelled")
    assert "unspelled was not searched" in report(day, "--text", "Paris").unchecked
    assert "unspelled was not searched" in report(day, "--text", "Berlin").err
    assert "needs the model's tokenizer" in report(day, "--text", "Paris", "--run", "unspelled").err
    monkeypatch.setattr(search, "MOST_MATCHES", 1)
    assert "over 1 requests match" in report(day, "--text", "a").err


def test_text_keeps_the_faults_of_every_check(tap, tmp_path, words, report):
    record(tap, TWINS, scale(float("nan"), 3, "other", "L1.kv"))
    nan, healthy = (report(tap, "--text", text, "--tokenizer", tmp_path / "model") for text in ("()", '"#$'))
    assert (nan.first("kind", "req"), healthy.code, len(found(healthy))) == (("nonfinite", "other"), 0, 2)


@pytest.mark.parametrize(
    ("flags", "run", "steps", "code"),
    [
        (("--since", NOON + 11.5, "--until", NOON + 12), "old", (12, 12), 1),
        (("--since", "2026-03-14T12:00:13Z", "--until", "2026-03-14T14:00:22+02:00"), "old", (13, 22), 0),
        (("--until", "2026-03-14 12:00:11 UTC"), "old", (1, 11), 0),
        (("--since", NOON - 5, "--run", "all"), "old", (1, 43), 1),
        (("--since", NOON + 100), "new", (1, 12), 0),
        (("--since", NOON + 8, "--steps", "2-9", "--run", "old"), "old", (8, 9), 0),
    ],
)
def test_a_stretch_of_time(day, report, flags, run, steps, code):
    result = report(day, *flags)
    assert (result.code, result.json["run"]["id"]) == (code, run)
    assert (result.json["steps"]["first"], result.json["steps"]["last"]) == steps


def test_a_time_without_steps_is_not_clean(day, report):
    for flags in (("--since", NOON + 100, "--until", NOON + 200), ("--until", NOON), ("--since", NOON + 2 * DAY)):
        result = report(day, *flags)
        assert (result.code, "12:00:01 UTC to 2026-03-14 12:00:43 UTC in run old" in result.err) == (2, True)
    assert report(day, "--req", "late", "--until", NOON + 20).code == 2
    (day / "tap-rank0.00002.jsonl").unlink()  # steps 15 to 21
    assert report(day, "--since", NOON + 18, "--until", NOON + 30).first("kind", "step") == ("missing_steps", 15)


def test_a_request_is_found_whole_from_a_moment_of_it(day, report):
    for flags in (("--text", "capital"), ("--text", "of course"), ("--req", "req-1", "--run", "old")):
        own = report(day, *flags, "--since", NOON + 16, "--until", NOON + 17).json["tokens"][0]
        assert (own["prompt_text"], own["text"]) == ("The capital of\n  France?", " It is Paris, of course.")


def test_each_replica_has_its_own_steps_in_a_stretch_of_time(tap, report):
    for dp, (delay, misfed_at) in enumerate([(0, 5), (20, 25)]):
        place = {"rank": dp, "coords": Coordinates(0, 0, dp), "sizes": Coordinates(1, 1, 2)}
        served = [Served(f"r{dp}", [1], list(range(40)), misfed_at=misfed_at)]
        write_run(tap, served, NOON + delay, f"tap-rank{dp}.jsonl", **place)
    assert report(tap, "--since", NOON + 23, "--until", NOON + 30).code == 0
    assert [each["time"] - NOON for each in report(tap).findings] == [5, 45]


def test_times_and_hosts_are_shown(day, report, cli, tmp_path):
    result = report(day, "--run", "old")
    assert (result.first("step", "time"), result.json["run"]["host"]) == ((12, NOON + 12), "gpu-7")
    text = cli(day, "--run", "old", "--html", tmp_path / "page.html").out
    for shown in (text, (tmp_path / "page.html").read_text()):
        assert "time: 2026-03-14 12:00:12 UTC" in shown
        assert "on gpu-7" in shown


def test_a_requests_settings_prefix_hit_and_neighbours(day, report, cli):
    own = report(day, "--text", "Paris").json["tokens"][0]
    assert (own["settings"], own["cached"], own["time"]) == ({"temperature": 0.7, "seed": None}, 4, NOON + 1)
    assert own["neighbours"] == [{"req": "req-10", "steps": 20}]
    assert "neighbours: req-1 (20 steps) and late (6 steps)" in cli(day, "--req", "req-10").out
    assert "settings: temperature=0.7\n    cached: 4 tokens" in cli(day, "--req", "req-1").out


@pytest.fixture
def in_new_york(monkeypatch):
    monkeypatch.setenv("TZ", "EST5")
    monkeypatch.setattr(time, "time", lambda: NOON)
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("2026-03-14T06:30", "14 11:30:00"),
        (" 2026-03-14  06:30:15 ", "14 11:30:15"),
        ("2026-03-14 06:30:15 +0100", "14 05:30:15"),
        ("2026-03-14t06:30z", "14 06:30:00"),
        ("2026-03-14", "14 05:00:00"),
        ("20260314", "14 05:00:00"),
        ("6:30", "14 11:30:00"),
        ("23:00", "14 04:00:00"),
        ("11:00 UTC", "14 11:00:00"),
        ("1773489601.5", "14 12:00:01"),
        ("1773489601500", "14 12:00:01"),
        ("2h", "14 10:00:00"),
        ("1d1h30m", "13 10:30:00"),
        ("90 minutes ago", "14 10:30:00"),
        ("now", "14 12:00:00"),
    ],
)
def test_times_as_people_write_them(in_new_york, text, utc):
    assert f"{datetime.fromtimestamp(TimeWindow.parse(text, None).since, UTC):%d %H:%M:%S}" == utc


def test_until_a_date_takes_in_that_day(in_new_york):
    assert TimeWindow.parse(None, "2026-03-14").until == pytest.approx(NOON + 17 * 3600, abs=0.01)


@pytest.mark.parametrize("text", ["", "yesterday", "03/04/2026", "2x", "nan", "1e999", "2026-13-01", "25:00", "9" * 40])
def test_what_is_no_time_is_refused(day, report, text):
    result = report(day, "--since", text)
    assert (result.code, "is not a time: write" in result.err) == (2, True)


def test_since_after_until_is_refused(day, report):
    assert "after --until" in report(day, "--since", "1h", "--until", "2h").err
