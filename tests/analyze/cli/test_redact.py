import re
from pathlib import Path

import pytest

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.redaction import redacted
from tapreport.analyze.result.result import Result, Table
from tests.analyze.made import Served, write_run, write_tokenizer
from tests.toy import Ask, edit_lines, record, scale

TAPS = Path(__file__).parents[3] / "fixtures" / "taps"
SECRET = re.compile("secret|98765[0-9]", re.IGNORECASE)


@pytest.fixture
def tap(tmp_path):
    return tmp_path / "secret-folder"


@pytest.fixture
def everything(cli, tmp_path):
    """A command's exit code, and all that it writes in each form."""

    def run(*args):
        page = tmp_path / "page.html"
        page.write_text("")
        text, as_json = cli(*args, "--html", page), cli(*args, "--json")
        assert as_json.json["verdict"]
        return text.code, text.out + text.err + as_json.out + as_json.err + page.read_text()

    return run


def leaks(text):
    return SECRET.findall(re.sub(r"\d+\.\d+", "", text))  # a fraction may have any digits


def test_a_report_leaks_nothing(tap, tmp_path, everything, report):
    words = write_tokenizer(tmp_path / "secret-model")
    head = {"model": str(tmp_path / "secret-model"), "host": "secret-host", "run": "secret-run"}
    head |= {"warnings": ["secret"], "engine": {"revision": "secret"}, "versions": {"vllm": "0.35.0", "secret": "1"}}
    served = [
        Served("secret-1", [987651, 987652], [987653, 987654] * 20, sampling={"stop": ["secret"]}, misfed_at=4),
        Served("secret-2", words("my secret"), words("your secret")),
    ]
    write_run(tap, served, **head)
    edit_lines(
        tap / "tap-rank0.jsonl", lambda lines: [*lines, b'{"err":"secret","lost":"secret","step":1,"last_step":1}\n']
    )
    (tap / "tap-rank5.jsonl").write_text("secret")
    for flags in ((), ("--req", "secret-1"), ("--text", "my secret"), ("--run", "all", "--all-pairs")):
        (code, plain), (same, clean) = everything(tap, *flags), everything(tap, *flags, "--redact")
        assert (bool(leaks(plain)), leaks(clean), same) == (True, [], code)
        assert ('id="warning"' in plain, 'id="warning"' in clean, str(tmp_path) in clean) == (True, False, False)
    plain, clean = report(tap), report(tap, "--redact")
    kept = ("kind", "severity", "step", "rank", "pos", "time")
    assert [[f[key] for key in kept] for f in clean.findings] == [[f[key] for key in kept] for f in plain.findings]
    assert (clean.rows, clean.json.keys() >= plain.json.keys()) == (plain.rows, True)
    assert clean.findings[0]["req"] == clean.json["leads"][0]["req"]


def test_twins_and_diffs_keep_their_place_and_size(tap, tmp_path, everything, report):
    asks = [Ask(f"secret-{name}", (987651, 987652)) for name in "ab"]
    record(tap, asks, scale(3, 4, "secret-b", "L1.kv"))
    good = record(tmp_path / "secret-good", asks)
    for args in ((tap, "--all-pairs"), ("diff", good, tap)):
        code, clean = everything(*args, "--redact")
        plain, own = report(*args), report(*args, "--redact")
        assert (code, leaks(clean), own.first("checkpoint", "last_good")) == (1, [], ("L1.kv", "L0.mlp.out"))
        assert own.findings[0]["evidence"]["distance"] == plain.findings[0]["evidence"]["distance"]


@pytest.mark.parametrize("name", ["format1", "format1-ledger", "format1-states", "pretrained/smollm-decode"])
def test_real_taps(everything, report, name):
    plain, (code, clean) = report(TAPS / name), everything(TAPS / name, "--redact")
    private = [each["req"] for each in plain.json["tokens"]] + [plain.json["run"]["model"], str(TAPS)]
    assert (code, [each for each in private if each in clean]) == (plain.code, [])


def test_errors_leak_nothing(tap, everything):
    record(tap, [Ask("secret-1")])
    for args in ((tap / "secret",), (tap, "--req", "secret-2"), (tap, "--run", "secret"), (tap, "--since", "secret")):
        code, clean = everything(*args, "--redact")
        assert (code, leaks(clean)) == (2, [])


def test_what_is_added_later_is_left_out():
    secret = "/secret 987654"
    finding = Finding(
        "new_kind", "fault", secret, secret, evidence={"new": 987654, "rows": secret}, next=secret, file=secret
    )
    shown = {"remarks": [secret], "facts": {secret: secret}, "tables": [Table(secret, [])], "fields": {"new": secret}}
    result = redacted(Result([finding], [Coverage("new", True, detail=secret)], if_clean=secret, **shown))
    assert (
        leaks(repr([vars(result), list(result.findings)][1:]) + repr({**vars(result), "findings": 0, "leads": 0})) == []
    )
