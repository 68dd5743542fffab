"""Runs a part in a process of its own. One bad memory access ends a process's use of CUDA, and a kernel may hang."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

T = TypeVar("T")


class PartDiedError(RuntimeError):
    """Its process ended before the part did."""


def isolated(part: Callable[[], Iterable[T]], seconds: float) -> Iterator[T]:
    """What the part yields, as it comes. Raises PartDiedError or TimeoutError. CUDA must not have been started."""
    context = multiprocessing.get_context("fork")  # torch takes seconds to import again
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(part, receiver, sender))
    process.start()
    sender.close()
    deadline = time.monotonic() + seconds
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            if (item := receiver.recv()) is None:
                return
            yield item
        raise TimeoutError(f"it was stopped after {seconds:.0f} s")
    except EOFError:
        process.join()
        code = process.exitcode or 0
        raise PartDiedError(f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"status {code}") from None
    finally:
        process.kill()
        process.join()
        receiver.close()


def _run(part: Callable[[], Iterable[object]], receiver: "Connection", sender: "Connection") -> None:
    receiver.close()  # so that this process ends at its next item if the command is killed
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(2, 1)  # a compiler may print, and standard output is for the result
    torch.set_num_threads(1)  # the tensors are small, and a fork has none of its parent's threads
    for item in part():
        sender.send(item)
    sys.stdout.flush()
    sender.send(None)
