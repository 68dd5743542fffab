"""The processes that torchrun starts. Each gets every result, so all of them take the same next step."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from tapreport.analyze.result.errors import InputError

T = TypeVar("T")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


class ProcessGroup:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self._group: Any = None
        # WORLD_SIZE alone is not enough: training pods set it for every shell.
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            from torch import distributed

            with _stdout_to_stderr():  # some versions of gloo greet on stdout, where the JSON goes
                distributed.init_process_group("gloo")
            self.rank, self.size, self._group = distributed.get_rank(), distributed.get_world_size(), distributed

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If one rank's input is bad, all of them raise its error."""
        if self._group is None:
            return [work()]
        results: list[Any] = [None] * self.size
        try:
            mine: T | InputError = work()
        except InputError as error:
            mine = InputError(f"rank {self.rank}: {error}") if self.rank else error
        self._group.all_gather_object(results, mine)
        for result in results:
            if isinstance(result, InputError):
                self.leave_together()
                raise result
        return results

    def agree(self, work: Callable[[], T], summary: Callable[[T], object]) -> T:
        """This rank's result, once every rank is known to have the like."""
        if self._group is None:
            return work()
        mine: list[T] = []

        def summarize() -> object:
            mine.append(work())
            return summary(mine[0])

        summaries = self.gather(summarize)
        if odd := [rank for rank, other in enumerate(summaries) if other != summaries[0]]:
            self.leave_together()
            raise InputError(f"rank {odd[0]} sees other files than rank 0: every rank must see all the weights")
        return mine[0]

    def leave_together(self) -> None:
        """torchrun kills the rest when one rank exits with an error, so none does until rank 0 has printed."""
        if self._group is not None:
            atexit.register(self._leave)

    def _leave(self) -> None:
        with suppress(OSError, RuntimeError):
            sys.stdout.flush()
            self._group.barrier()
        self._group.destroy_process_group()
