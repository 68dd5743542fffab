"""Shares reading among threads and ranks. Results merge in one order, so they do not depend on how many there are."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from .findings import DamageError
from .process_group import ProcessGroup
from .progress import Progress
from .tiles import TILE_BYTES

Item = TypeVar("Item")
R = TypeVar("R")

# Each holds a few tiles, so this bounds the memory.
MOST_THREADS = 8
# What one rank does before the ranks exchange results.
ROUND_BYTES = 512 << 20
ROUND_JOBS = 2048


@dataclass(frozen=True)
class Job(Generic[R]):
    size: int  # bytes
    run: Callable[[], R]


class Workers:
    def __init__(self, ranks: ProcessGroup, remote: bool) -> None:
        # Freeing one large block makes glibc keep freed memory of that size. Otherwise it returns each tile to the
        # kernel, and faulting the pages in again costs more than the reading.
        np.empty(2 * TILE_BYTES, np.uint8)
        self.ranks = ranks
        self.bytes_by_rank = [0] * ranks.size
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = MOST_THREADS if remote else min(MOST_THREADS, cores)

    def fold(
        self,
        label: str,
        total: int,
        items: Sequence[Item],
        jobs_of: Callable[[Item], Iterable[Job[R]]],
        merge: Callable[[R, R], R],
    ) -> Iterator[tuple[Item, R | DamageError | None]]:
        """Each item as it is finished, with its jobs' merged result, or None if it has no job."""
        jobs = ((number, job) for number, item in enumerate(items) for job in jobs_of(item))
        at = 0
        merged: R | DamageError | None = None
        with closing(Progress(label, total, self.ranks.rank == 0)) as progress:
            for (number, job), result in self._results(jobs):
                progress.advance(job.size)
                while at < number:
                    yield items[at], merged
                    at, merged = at + 1, None
                if not isinstance(merged, DamageError):
                    merged = result if merged is None or isinstance(result, DamageError) else merge(merged, result)
        for item in items[at:]:
            yield item, merged
            merged = None

    def each(
        self, label: str, items: Sequence[Item], size: Callable[[Item], int], run: Callable[[Item], R]
    ) -> Iterator[tuple[Item, R | DamageError | None]]:
        total = sum(map(size, items))
        return self.fold(label, total, items, lambda item: [Job(size(item), partial(run, item))], lambda one, _: one)

    def _results(self, jobs: Iterator[tuple[int, Job[R]]]) -> Iterator[tuple[tuple[int, Job[R]], R | DamageError]]:
        pool = ThreadPoolExecutor(self._threads)
        try:
            while batch := self._next_round(jobs):
                mine = pool.map(_attempt, self._share([job for _, job in batch]))
                results = mine if self.ranks.size == 1 else itertools.chain(*self.ranks.gather(partial(list, mine)))
                yield from zip(batch, results, strict=True)
        finally:
            pool.shutdown(cancel_futures=True)

    def _next_round(self, jobs: Iterator[tuple[int, Job[R]]]) -> list[tuple[int, Job[R]]]:
        batch, size = [], 0
        for numbered in itertools.islice(jobs, ROUND_JOBS * self.ranks.size):
            batch.append(numbered)
            if (size := size + numbered[1].size) >= ROUND_BYTES * self.ranks.size:
                break
        return batch

    def _share(self, jobs: list[Job[R]]) -> list[Job[R]]:
        """This rank's run of jobs, where all the runs have about as many bytes."""
        total, before, mine = sum(job.size + 1 for job in jobs), 0, []
        for job in jobs:
            rank = (before + job.size // 2) * self.ranks.size // total
            before += job.size + 1
            self.bytes_by_rank[rank] += job.size
            if rank == self.ranks.rank:
                mine.append(job)
        return mine


def _attempt(job: Job[R]) -> R | DamageError:
    try:
        with np.errstate(all="ignore"):  # NaN and infinity are what we are here to meet
            return job.run()
    except DamageError as damage:
        return DamageError(*damage.args)  # without its traceback, which holds the tile
