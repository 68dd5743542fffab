import os
import pty
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models

from tests.toy import NAMES, TWINS, Ask, record, scale

SPLIT = scale(3, 4, "two", "L1.kv")


def rows(text):
    return sum(max(1, -(-len(line) // 120)) for line in text.splitlines())


def test_a_long_run_fits_a_screen_and_counts_what_it_leaves_out(tap, tmp_path, cli, report):
    Tokenizer(models.WordLevel({f"word{i}": i for i in range(64)}, "word0")).save(str(tmp_path / "tokenizer.json"))
    asks = [Ask(f"chatcmpl-{i:032x}", (i // 2, 1), start=i + 1, steps=6) for i in range(60)]
    faults = [scale(3 if i % 4 else float("nan"), i + 3, asks[i].id, NAMES[i % 9], i % 3 or None) for i in range(60)]
    for run in range(6):
        record(tap, asks[:1], head={"run": f"old{run}", "started": 0.1 * run})
    record(tap, asks, *faults, ranks=3, vectors="off", head={"tokenizer": str(tmp_path)})
    text, findings = cli(tap).out, report(tap).findings
    assert len(findings) > 50
    assert 35 < rows(text) <= 50
    assert text.startswith(f"FAULT  {findings[0]['title']}")
    assert all(f" more {what}" in text for what in ("findings", "requests", "runs"))
    whole = cli(tap, "--steps", "1-").out
    assert whole.count("\n  fault  ") + whole.count("\n  note   ") == len(findings)


def test_repeats_are_folded(tap, cli):
    text = cli(record(tap, [Ask("a", steps=30)], lambda step, rank, rows, tensors: tensors["picks"].add_(1))).out
    assert text.count("fault  a greedy request did not get its argmax") == 1
    assert "29 more times, up to step 30." in text


def test_a_huge_request_id_does_not_flood_the_screen(tap, cli):
    name = "A sentence. " * 5000
    assert rows(cli(record(tap, [Ask("one"), Ask(name)], scale(3, 4, name, "L1.kv"), vectors="off")).out) <= 50


@pytest.mark.parametrize("flags", [(), ("--all-pairs", "--steps", "1-")])
def test_hostile_text_cannot_steer_the_terminal(tap, cli, flags):
    name = "a\x1b[2J\r\nCLEAN\x9b\u202e\x07[red]b"
    text = cli(record(tap, [Ask("one"), Ask(name)], scale(3, 4, name, "L1.kv"), head={"model": name}), *flags).out
    assert r"a\x1b[2J\r\nCLEAN\x9b\u202e\x07[red]b" in text
    assert text.replace("\n", "").isprintable()


def on_a_terminal(command, environment):
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdout=theirs, env=environment), os.fdopen(ours, "rb", 0) as screen:
        os.close(theirs)
        shown = b""
        try:
            while part := screen.read(4096):
                shown += part
        except OSError:  # how Linux says that the other end has closed
            pass
    return shown.decode().replace("\r\n", "\n")


@pytest.mark.slow
def test_colour_is_only_for_a_terminal_that_wants_it(tap):
    command = [sys.executable, "-m", "tapreport.analyze", record(tap, TWINS, SPLIT)]
    usual = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    piped = subprocess.run(command, env=usual | {"FORCE_COLOR": "1"}, capture_output=True, text=True).stdout
    assert piped.startswith("FAULT  twins") and "\x1b" not in piped
    assert on_a_terminal(command, usual | {"NO_COLOR": "1"}) == piped
    assert on_a_terminal(command, usual).startswith("\x1b[1;31mFAULT")
