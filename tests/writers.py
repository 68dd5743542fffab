"""Finds the writers' processes from outside, by the files that they hold."""

import time
from contextlib import suppress
from pathlib import Path


def writers_of(tap):
    pids = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_writer = b"tapreport.tap.writer" in (process / "cmdline").read_bytes()
            if is_writer and any(link.readlink().parent == tap for link in (process / "fd").iterdir()):
                pids.add(int(process.name))
    return pids


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def wait_for_writers(tap):
    wait_until(lambda: not writers_of(tap))
