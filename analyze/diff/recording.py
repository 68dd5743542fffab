"""One run as a table of rows, whatever its steps, ranks and stages were."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.analyze.reader.aligned_step import AlignedStep
from tapreport.analyze.reader.foreign import ForeignFormat
from tapreport.analyze.reader.missing_request import no_such_request
from tapreport.analyze.reader.run_reader import RunReader
from tapreport.analyze.reader.runs import Run, Tap, open_tap
from tapreport.analyze.reader.stream import RankStream, StepGroup
from tapreport.analyze.reader.timelines import store_tokens
from tapreport.analyze.reader.unshard import ShardMap
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.fingerprints import CELL, Cells
from tapreport.tap.format.records import Header, NewRequest, Step
from tapreport.tap.format.step_range import StepRange

# `req` indexes the recording's requests, and `index` the step's fingerprinted rows. A row comes again, with another
# `view`, for each TP rank whose copy of it differs from the first's. Without a sampled token, `sampled` is -1.
_WHERE = [(name, "<i8") for name in ("req", "pos", "token", "step", "index", "rank", "view", "weights")]
_SAMPLED = [("sampled", "<i8"), ("argmax", "<i8"), ("runner_up", "<i8"), ("gap", "<f8"), ("logit_gap_to_best", "<f8")]
_LOGPROBS = [(name, "<f4") for name in ("logprob", "tempered", "returned")]  # NaN where it has none
# `key` is for pairing, which may change it. `own_key` is as recorded.
ROW = np.dtype([("key", "<u8"), ("own_key", "<u8"), ("digest", "<u8"), ("decode", "?"), *_WHERE, *_SAMPLED, *_LOGPROBS])
Rows = NDArray[Any]


@dataclass(frozen=True)
class Source:
    """The part of a tap to load."""

    path: Path
    run: str | None = None
    steps: StepRange = StepRange()  # noqa: RUF009 (it is frozen)
    req: str = ""
    whole: bool = True  # False seeks to `steps`, for requests that are known to start within them
    formats: Sequence[ForeignFormat] = ()  # other recorders', whose files may lie beside ours


class Recording:
    """`rows` is in memory, and `cells`, [rows, checkpoints], in a temporary file."""

    def __init__(self, source: Source, label: str, watch: Callable[[Step], object] | None = None) -> None:
        """`label` names the run in messages. `watch` sees each step."""
        self.source, self.label, self.store = source, label, ResultStore()
        tap = open_tap(source.path, source.formats, thorough=source.whole)
        self.run, self.header = _choose_run(tap, source)
        # From the start, as a request's tokens and settings are recorded only when it is admitted.
        read_from = None if source.whole else source.steps.first
        reader = RunReader(tap, self.run, self.store, source.steps, read_from, draws=True)
        self.other_runs, self.strip = reader.other_runs, reader.strip
        self.shard_map = ShardMap(self.run.headers)
        self.reqs: list[str] = []
        self.requests: dict[str, NewRequest] = {}  # without their tokens
        self.dumps: dict[tuple[int, int], Path] = {}  # by step and rank
        self._numbers: dict[str, int] = {}
        self._chunks: list[Rows] = [np.empty(0, ROW)]
        with tempfile.TemporaryFile() as self._spool:
            for group in reader:
                self._read(group, watch)
            self._spool.flush()
            self.rows = np.concatenate(self._chunks)
            shape = len(self.rows), len(self.shard_map.checkpoints)
            self.cells: Cells = np.memmap(self._spool, CELL, "r", shape=shape) if all(shape) else np.zeros(shape, CELL)
        self._chunks.clear()

    def req_of(self, row: int) -> str:
        return self.reqs[int(self.rows["req"][row])]

    def ranks_of(self, row: int) -> tuple[int, ...]:
        """Those of its replica that have a file."""
        ranks = next(ranks for ranks in self.run.replicas if self.rows["rank"][row] in ranks)
        return tuple(rank for rank in ranks if rank in self.run.segments)

    def shard_owners(self, row: int, name: str) -> list[tuple[int, int]]:
        """The rank and the column of each shard of a row's checkpoint."""
        owners = self.shard_map.shard_owners(self.ranks_of(row), int(self.rows["view"][row]))
        return owners.get(self.shard_map.indices[name], [])

    def shards(self, row: int, name: str) -> Cells:
        """A row's checkpoint as its ranks recorded it, read again from their files."""
        step, index, found = int(self.rows["step"][row]), self.rows["index"][row], []
        for rank, column in self.shard_owners(row, name):
            records: RankStream[Step] = RankStream(self.run.segments[rank], StepRange(step, step), skim=False)
            found += [record.fingerprints.cells()[index, column] for record, _ in records]
        return np.array(found, CELL)

    def _read(self, group: StepGroup[Step], watch: Callable[[Step], object] | None) -> None:
        store_tokens(self.store, group)
        admitted = group.records[max(group.records)].admitted  # only the last stage knows its sampler
        self.requests.update((each.req, replace(each, tokens=[])) for each in admitted)
        if watch:
            watch(group.first_rank)
        if group.step in self.source.steps:
            self._add(group)

    def _add(self, group: StepGroup[Step]) -> None:
        steps = AlignedStep.of(group).steps
        wanted = np.flatnonzero(
            np.array([self.source.req in req for req in group.first_rank.reqs])[group.first_rank.row_to_req]
        )
        if not len(wanted):
            return
        for rank, step in steps.items():
            if step.dump:
                self.dumps[step.step, rank] = self.run.segments[rank][0].path.parent / Path(step.dump).name
        rows, own = (
            self._describe(steps)[wanted],
            {rank: step.fingerprints.cells()[wanted] for rank, step in steps.items()},
        )
        seen = np.empty((0, len(rows)), np.uint64)
        for view, rank in sorted({self.shard_map.headers[r].coords.tp: r for r in reversed(steps)}.items()):
            cells = self.shard_map.whole(own, view)
            rows["digest"], rows["view"], rows["rank"] = cells["hash"].sum(1), view, rank
            new = (seen != rows["digest"]).all(0)
            seen = np.vstack([seen, rows["digest"]])
            self._chunks.append(rows[new])
            self._spool.write(cells[new].tobytes())

    def _describe(self, steps: dict[int, Step]) -> Rows:
        lead = next(iter(steps.values()))
        for req in lead.reqs:
            if self._numbers.setdefault(req, len(self.reqs)) == len(self.reqs):
                self.reqs.append(req)
        rows, owners = np.zeros(len(lead.rows), ROW), lead.row_to_req
        rows["key"] = rows["own_key"] = lead.keys
        rows["step"] = lead.step
        rows["weights"] = lead.weight_version
        rows["index"] = range(len(rows))
        rows["req"] = np.array([self._numbers[req] for req in lead.reqs])[owners]
        # Its place in the sequence, even if the position that the model was given is wrong.
        rows["pos"] = (lead.device_computed - lead.query_start_loc)[owners] + lead.rows
        rows["token"] = lead.tokens[lead.rows]
        rows["decode"], rows["sampled"], rows["argmax"] = ~lead.prefill[owners], -1, -1
        rows["logprob"] = rows["tempered"] = rows["returned"] = np.nan
        if samples := next((step.samples for step in steps.values() if step.samples), None):
            _, mine, theirs = np.intersect1d(lead.rows, samples.row, return_indices=True)
            for name, _ in _SAMPLED + _LOGPROBS:
                if (values := getattr(samples, name)) is not None:
                    rows[name][mine] = values[theirs]
        return rows


def recording_with_request(source: Source, label: str, watch: Callable[[Step], object] | None = None) -> Recording:
    """Of the latest run that has a request for `source.req`, unless the source names a run."""
    first = Recording(source, label, watch)
    others = [] if source.run else [run for run in reversed(first.other_runs) if run.header]
    known: list[str] = []
    for each in chain([first], (Recording(replace(source, run=run.id), label, watch) for run in others)):
        if not source.req or any(each.store.requests(source.req)):
            return each
        known += each.store.requests("")
    raise no_such_request(source.req, source.path, StepRange(), known)


def _choose_run(tap: Tap, source: Source) -> tuple[Run, Header]:
    if (run := tap.choose(source.run)) is None:
        raise InputError(f"{source.path} holds no run: its files are empty")
    if run.foreign:
        raise InputError(
            f"{source.path} is a {run.foreign.name} tap, which has no prefix keys: use `tapreport compare`"
        )
    assert run.header
    return run, run.header
