"""The writer in its own process: it outlives the engine, the engine outlives it, and `tapreport set` reaches it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from tapreport.tap.capture import step_buffer
from tapreport.tap.capture.ring import D2HRing
from tapreport.tap.messages.shared import MessageLog
from tests.toy import TWINS, Ask, Toy, header, scale
from tests.writers import wait_for_writers, wait_until, writers_of

pytestmark = pytest.mark.slow

LONG = [Ask("one", steps=99), Ask("two", steps=99)]


def process_of(toy):
    return toy.recorder._sender.link.process


def steps(toy, numbers, asks=LONG):
    for step in numbers:
        toy.step(asks, step)


def test_messages_of_any_size_arrive_whole_and_then_take_no_memory():
    sender, rng = MessageLog(), np.random.default_rng(0)
    receiver, sizes = MessageLog(sender.fd), [0, 5, 3 << 20, (1 << 20) - 8, 1 << 20, 700_000, 9 << 20, 1]
    for some in (sizes[:1], sizes, sizes[::-1]):
        messages = [rng.bytes(size) for size in some]
        for message in messages:
            sender.append(message)
        assert [bytes(each) for each in receiver.read()] == messages
    assert os.fstat(sender.fd).st_blocks * 512 < 5 << 20
    os.close(sender.fd)


def test_it_has_no_torch_even_for_a_dump_and_nothing_in_dev_shm(tap):
    toy = Toy(tap, own_process=True)
    steps(toy, [1, 2], [Ask("tapdump")])
    toy.recorder.drain()
    maps, process = Path(f"/proc/{process_of(toy).pid}/maps").read_text(), process_of(toy)
    assert ("memfd:tapreport" in maps, "libtorch" in maps, "/dev/shm" in maps) == (True, False, False)
    toy.recorder.close()
    assert (process.returncode, len(list(tap.glob("*.pt")))) == (0, 2)


ENGINE = """
import os, sys, time, pathlib
from tests.toy import *
toy = Toy(pathlib.Path(sys.argv[1]), own_process=True, output="journal")
for step in range(1, int(sys.argv[2])):
    toy.step(TWINS, step)
if not os.fork():  # a child that keeps the engine's files open
    time.sleep(600)
print(flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(("end", "code"), [(6, 3), (10, 0)])
def test_a_killed_engine_leaves_all_its_steps_and_no_writer(tap, report, end, code):
    engine = subprocess.Popen([sys.executable, "-c", ENGINE, tap, str(end)], start_new_session=True)
    try:
        assert engine.wait() == -signal.SIGKILL
        wait_for_writers(tap)
    finally:
        os.killpg(engine.pid, signal.SIGKILL)
    result = report(tap)
    assert (result.code, result.kinds, result.json["steps"]["count"]) == (code, ["abrupt_end"], min(end - 1, 8))
    assert result.rows["pairs"] > 4  # from the fingerprints that were in memory


def test_it_ignores_the_signal_that_stops_a_service(tap, report):
    toy = Toy(tap, own_process=True)
    process_of(toy).terminate()
    toy.run()
    assert (report(tap).code, report(tap).json["steps"]["count"]) == (0, 8)


def test_a_dead_writers_successor_counts_the_loss_finds_faults_and_keeps_the_budget(tap, report):
    toy = Toy(tap, tampers=[scale(torch.nan, 90, "two", "L1.kv")], own_process=True, max_bytes=100_000)
    steps(toy, range(1, 40))
    toy.recorder.drain()
    process_of(toy).kill()
    process_of(toy).wait()
    steps(toy, range(40, 99))
    toy.recorder.close()
    result = report(tap)
    assert (result.first("kind", "step"), result.json["other_runs"]) == (("nonfinite", 90), [])
    assert sum(path.stat().st_size for path in tap.iterdir()) <= 100_000
    assert (writers_of(tap), list(tap.glob(".*"))) == (set(), [])


def test_a_writer_that_dies_just_before_the_end_is_still_counted(tap, report):
    toy = Toy(tap, own_process=True)
    process_of(toy).send_signal(signal.SIGSTOP)
    steps(toy, range(1, 6))
    process_of(toy).kill()
    process_of(toy).wait()
    toy.recorder.close()
    assert (report(tap).code, "lost the whole step 5 times in steps 1-5" in report(tap).out) == (3, True)


def test_a_full_ring_drops_steps_says_so_and_keeps_the_twins(tap, monkeypatch, report):
    monkeypatch.setattr(step_buffer, "D2HRing", lambda device, *sizes: D2HRing(device, 1 << 16, 40_000, True))
    monkeypatch.setattr(step_buffer, "_SPARE_BYTES", 20_000)
    monkeypatch.setattr(step_buffer, "HELD_BYTES", 0)
    toy = Toy(tap, own_process=True, vectors="off")
    process_of(toy).send_signal(signal.SIGSTOP)
    steps(toy, range(1, 21))
    process_of(toy).send_signal(signal.SIGCONT)
    toy.recorder.drain()
    toy.recorder._buffer.numbers.release_all()  # a real ring is much larger than what the writer holds on to
    toy.step(LONG, 21)
    toy.recorder.close()
    result = report(tap)
    assert (result.code, set(result.kinds)) == (3, {"recorder_error", "missing_steps"})
    assert "-20: the ring was full" in result.out
    assert report(tap, "--steps", "21").rows["pairs"] == 1


def test_a_step_is_read_only_once_its_copy_has_arrived(tap):
    toy = Toy(tap, own_process=True)
    host = toy.recorder._buffer.numbers.host
    arrived, host.arrived = host.arrived, np.zeros(1, np.int64)
    toy.step(TWINS, 1)
    time.sleep(0.3)
    assert b'"step":1' not in toy.path.read_bytes()
    arrived[:] = host.arrived
    wait_until(lambda: b'"step":1' in toy.path.read_bytes())
    toy.recorder.close()


def test_an_alert_is_one_line_that_a_shell_can_run_and_a_flood_is_summed_up(tap, capfd):
    names = ["it's\n$(evil)", *(f"r{n}" for n in range(15))]
    toy = Toy(tap, tampers=[scale(torch.nan, None, req, "L1.kv") for req in names], own_process=True, output="journal")
    steps(toy, range(1, 5), [Ask(req, (n,)) for n, req in enumerate(names)])
    toy.recorder.close()
    first, *others, last = capfd.readouterr().err.splitlines()
    start = "tapreport: FAULT nonfinite step 1 rank 0 req it's\\n$(evil) at L1.kv"
    assert first == f"""{start}; run: tapreport {tap} --req 'it'"'"'s\\n$(evil)'"""
    assert (len(others), last) == (10, f"tapreport: rank 0 found 5 more faults; run: tapreport {tap}")


def test_ranks_may_take_a_change_a_step_apart(tap, cli, report):
    toys = [Toy(tap, header(rank, 2), own_process=True) for rank in range(2)]
    changes = [["--level", "guard"], ["--req", "one"], ["--level", "off"], ["--level", "light"], ["--level", "off"]]
    for nth, flags in enumerate(changes):
        early = toys[nth % 2]
        steps(early, range(3 * nth + 1, 3 * nth + 3))
        steps(toys[1 - nth % 2], range(3 * nth + 1, 3 * nth + 4))
        assert [each["rank"] for each in cli("set", tap, *flags, "--json").json["answers"]] == [0, 1]
        time.sleep(0.05)
        early.step(LONG, 3 * nth + 3)
    for toy in toys:
        steps(toy, range(16, 30))
        toy.recorder.close()
    result = report(tap)
    assert (result.code, result.findings) == (0, [])
    assert "the steps from 15 on" in result.unchecked


def test_flush_writes_what_an_idle_server_holds(tap, cli, report):
    toy = Toy(tap, own_process=True, output="journal")
    steps(toy, range(1, 6))
    toy.recorder.drain()
    assert "pairs" not in report(tap).rows
    done = cli("set", tap, "--flush")
    assert (done.code, "wrote the fingerprints of 5 steps" in done.out, report(tap).rows["pairs"]) == (0, True, 7)
    toy.recorder.close()


def test_a_change_needs_a_running_server_and_does_not_reach_a_later_one(tap, cli, report):
    assert "no server records" in cli("set", tap, "--level", "off").err
    Toy(tap).run()
    for flags, cause in (
        ([], "give --level"),
        (["--level", "deep"], "need a restart"),
        (["--vectors", "some"], "--vectors 'some'"),
        (["--level", "off"], "no running server"),
    ):
        refused = cli("set", tap, *flags)
        assert (refused.code, cause in refused.err) == (2, True)
    Toy(tap, header(run="second", started=2.0)).run()
    assert report(tap).json["steps"]["count"] == 8
