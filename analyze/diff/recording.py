"""One run as a table of rows, whatever its steps, ranks and stages were."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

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
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.fingerprints import CELL, Cells
from tapreport.tap.format.records import Header, NewRequest, Step
from tapreport.tap.format.step_range import StepRange
from tapreport.tap.format.types import Hashes, Ints

from .disk_array import DiskArray

# `req` indexes the recording's requests, and `index` the step's fingerprinted rows. A row comes again, with another
# `view`, for each TP rank whose copy of it differs from the first's. Without a sampled token, `sampled` is -1.
_WHERE = [(name, "<i8") for name in ("req", "pos", "token", "step", "index", "rank", "view", "weights")]
_SAMPLED = [("sampled", "<i8"), ("argmax", "<i8"), ("runner_up", "<i8"), ("gap", "<f8"), ("logit_gap_to_best", "<f8")]
_LOGPROBS = [(name, "<f4") for name in ("logprob", "tempered", "returned")]  # NaN where it has none
# `key` is for pairing, which may change it. `own_key` is as recorded.
_FLAGS = [("decode", "?"), ("nonfinite", "?")]
ROW = np.dtype([("key", "<u8"), ("own_key", "<u8"), ("digest", "<u8"), *_FLAGS, *_WHERE, *_SAMPLED, *_LOGPROBS])
Rows = NDArray[Any]
_LOADED = ("numbers", "requests", "_table")  # a recording's properties that depend on its part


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
    """Its rows and their cells are in temporary files. `rows` loads them all, so take a long run a `part` at a time."""

    def __init__(self, source: Source, label: str, watch: Callable[[Step], object] | None = None) -> None:
        """`label` names the run in messages. `watch` sees each step."""
        self.source, self.label = source, label
        tap = open_tap(source.path, source.formats, thorough=source.whole)
        self.run, self.header = _choose_run(tap, source)
        self.store = ResultStore(self.run.replicas, self.run.started)
        # From the start, as a request's tokens and settings are recorded only when it is admitted.
        steps = dict.fromkeys(self.run.segments, source.steps)
        reader = RunReader(tap, self.run, self.store, steps, from_start=source.whole, draws=True)
        self.other_runs, self.strip = reader.other_runs, reader.strip
        self.shard_map = ShardMap(self.run.headers)
        self.dumps: dict[tuple[int, int], Path] = {}  # by step and rank
        self.adapters: set[str | None] = set()  # its requests', by hash or else by name
        self.rekey: Callable[[Hashes, NewRequest], Hashes] | None = None  # edits the keys of a request with an adapter
        self.all_rows = DiskArray(ROW)  # there, `req` is a request's number in the store
        self._cells = DiskArray(CELL, len(self.shard_map.checkpoints))
        self._chosen: Ints | None = None
        self.journal_steps = 0  # those that were asked for, and have no fingerprints
        for group in reader:
            self._read(group, watch)
        if self.journal_steps and source.req:
            message = (
                f"{count(self.journal_steps, 'step')} of {source.req!r} are only in a journal, without fingerprints."
            )
            note = Finding("missing_steps", "note", "fingerprints are missing", message, missing_evidence=True)
            self.store.add_finding(note)

    def part(self, numbers: Ints) -> Self:
        """The same run with only those of `all_rows`."""
        part = object.__new__(type(self))
        vars(part).update({name: value for name, value in vars(self).items() if name not in _LOADED}, _chosen=numbers)
        return part

    def around(self, row: int, reach: int) -> Self:
        """The part of the whole run that is within so many rows of this one."""
        return self.part(
            np.arange(max(self.numbers[row] - reach, 0), min(self.numbers[row] + reach, len(self.all_rows)))
        )

    @cached_property
    def numbers(self) -> Ints:
        """For each of `rows`, its place in `all_rows`."""
        return np.arange(len(self.all_rows)) if self._chosen is None else self._chosen

    @property
    def rows(self) -> Rows:
        return self._table[0]

    @property
    def reqs(self) -> list[str]:
        """Those that have rows, as they first appear."""
        return self._table[1]

    @cached_property
    def requests(self) -> dict[str, NewRequest]:
        """Those of `reqs` whose admission was read, without their tokens."""
        return {req: admission for req in self.reqs if (admission := self.store.requests.admission(req))}

    @cached_property
    def _table(self) -> tuple[Rows, list[str]]:
        rows, store = self.all_rows.take(self.numbers, [0])[:, 0], self.store.requests
        stored, firsts, which = np.unique(rows["req"], return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        rows["req"], reqs = np.argsort(order)[which], [store.by_number(number).req for number in stored[order].tolist()]
        if self.rekey:
            groups = np.split(np.argsort(rows["req"]), np.bincount(rows["req"]).cumsum())
            for own, request in zip(groups, map(store.admission, reqs), strict=False):
                if request and request.adapter:
                    rows["key"][own] = self.rekey(rows["key"][own], request)
        return rows, reqs

    def cells(self, rows: Ints, names: Sequence[str]) -> Cells:
        """[rows, those checkpoints]."""
        return self._cells.take(self.numbers[rows], [self.shard_map.indices[name] for name in names])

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
        store_tokens(self.store.requests, group)
        self.store.clock.add(next(iter(group.records)), group.step, group.first_rank.time)
        self.adapters.update(each.adapter_hash or each.adapter for each in group.records[max(group.records)].admitted)
        if watch:
            watch(group.first_rank)
        if group.step in self.source.steps and len(group.first_rank.rows):
            self._add(group)
        elif group.step in self.source.steps and group.first_rank.journal:
            self.journal_steps += any(self.source.req in req for req in group.first_rank.reqs)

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
            rows["nonfinite"] = cells["nonfinite"].any(1)
            self.all_rows.append(rows[new])
            self._cells.append(cells if new.all() else cells[new])

    def _describe(self, steps: dict[int, Step]) -> Rows:
        rank, lead = next(iter(steps.items()))
        rows, owners = np.zeros(len(lead.rows), ROW), lead.row_to_req
        rows["key"] = rows["own_key"] = lead.keys
        rows["step"] = lead.step
        rows["weights"] = lead.weight_version
        rows["index"] = range(len(rows))
        rows["req"] = self.store.requests.numbers(lead.reqs, rank, lead.step)[owners]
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
    known: list[ResultStore] = []
    for each in chain([first], (Recording(replace(source, run=run.id), label, watch) for run in others)):
        if not source.req or any(each.store.requests.ids(source.req)):
            return each
        known.append(each.store)
    raise no_such_request(
        source.req, source.path, StepRange(), (req for store in known for req in store.requests.ids())
    )


def _choose_run(tap: Tap, source: Source) -> tuple[Run, Header]:
    if (run := tap.choose(source.run)) is None:
        raise InputError(f"{source.path} holds no run: its files are empty")
    if run.foreign:
        raise InputError(
            f"{source.path} is a {run.foreign.name} tap, which has no prefix keys: use `tapreport compare`"
        )
    assert run.header
    return run, run.header
