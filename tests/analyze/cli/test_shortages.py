"""When the machine lacks something, the command says what, and never exits with a fault's code."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tapreport.analyze.checks import run
from tests.toy import TWINS, Ask, record, scale

COMMAND = [sys.executable, "-m", "tapreport.analyze"]


def start(*args, **options):
    done = subprocess.run([*COMMAND, *args], stderr=subprocess.PIPE, text=True, **options)
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr
    return done


@pytest.mark.parametrize("flags", [[], ["--json"], ["--help"]])
def test_a_full_stdout(tap, flags):
    with Path("/dev/full").open("w") as full:
        done = start(record(tap), *flags, stdout=full)
    assert (done.returncode, done.stderr) == (
        2,
        "tapreport: cannot write to standard output: No space left on device\n",
    )


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_stdout(tap, flags):
    done = start(record(tap), *flags, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (2, "tapreport: cannot write to standard output: it is closed\n")


def test_a_closed_stderr_keeps_the_message_out_of_the_json(tap):
    done = start(tap, "--json", stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2))
    assert (done.returncode, "does not exist" in json.loads(done.stdout)["error"]) == (2, True)


@pytest.mark.parametrize(
    ("tampers", "flags", "code"), [([], [], 0), ([scale(3, 4, "two", "L1.kv")], ["--json"], 1), ([], ["--help"], 0)]
)
def test_a_reader_that_has_gone_leaves_the_exit_code_alone(tap, tampers, flags, code):
    reader, writer = os.pipe()
    os.close(reader)
    done = start(record(tap, TWINS, *tampers), *flags, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (code, "")


@pytest.mark.parametrize("command", ["report", "diff"])
def test_no_room_for_temporary_files(tap, command):
    # A report keeps prompts in its database, which goes to disk at 2 MB. A diff spools fingerprints.
    record(tap, [Ask(f"{'long' * 100_000}{number}", (number,), start=number + 1, steps=2) for number in range(8)])

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = start(command, *[tap] * (1 + (command == "diff")), "--json", stdout=subprocess.PIPE, preexec_fn=limit)
    assert (done.returncode, "set TMPDIR to a folder with more room" in json.loads(done.stdout)["error"]) == (2, True)


@pytest.mark.parametrize("allocate", [lambda: bytearray(1 << 60), lambda: torch.empty(1 << 58)])
def test_no_memory(tap, cli, monkeypatch, allocate):
    monkeypatch.setattr(run, "find_leads", lambda *args: allocate())
    result = cli(record(tap))
    assert (result.code, result.err.startswith("tapreport: out of memory"), result.err.count("\n")) == (2, True, 1)


def test_probe_does_not_import_torch():
    code = "import sys, tapreport.analyze.probe.experiment; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.slow
def test_a_command_that_loads_triton_exits_quietly(tap):
    code = "import triton; from tapreport.analyze.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, record(tap)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
