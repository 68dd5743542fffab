"""One run as a table of rows, whatever its steps, ranks and stages were."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...tap.record import Admission, Header, Loss, Step
from ...tap.steps import StepRange
from ..charts import Strip
from ..checks import decode
from ..checks.base import Context
from ..checks.pairs.index import Batch
from ..checks.tokens import Tokens
from ..completeness import Completeness, file_notes, missing_rank, recorder_error
from ..errors import InputError
from ..findings import INPUTS
from ..runs import Run, open_tap
from ..scratch import Scratch
from ..stream import Moment, RankStream, side_by_side
from .cells import CELL, Cells, Layout, cells_of

# `req` indexes the recording's requests, and `index` the step's fingerprinted rows. A row comes again, with another
# `view`, for each TP rank whose copy of it differs from the first's. Without a pick, `sampled` is -1.
_WHERE = [(name, "<i8") for name in ("req", "pos", "token", "step", "index", "rank", "view", "weights")]
_PICK = [("sampled", "<i8"), ("argmax", "<i8"), ("runner_up", "<i8"), ("gap", "<f8"), ("behind", "<f8")]
ROW = np.dtype([("key", "<u8"), ("digest", "<u8"), ("decode", "?"), *_WHERE, *_PICK])
Rows = NDArray[Any]


@dataclass(frozen=True)
class Source:
    """The part of a tap to load."""

    path: Path
    run: str | None = None
    steps: StepRange = StepRange()  # noqa: RUF009 (it is frozen)
    req: str = ""
    whole: bool = True  # False seeks to `steps`, for requests that are known to start within them


class Recording:
    """`rows` is in memory, and `cells`, [rows, checkpoints], in a temporary file."""

    def __init__(self, source: Source, label: str, watch: Callable[[Step], object] | None = None) -> None:
        """`label` names the run in messages. `watch` sees each step."""
        self.source, self.label, self.scratch = source, label, Scratch()
        self.run, self.header = self._open()
        self.layout = Layout(self.run.headers)
        self.strip = Strip(rank for ranks in self.run.replicas for rank in ranks)
        self.reqs: list[str] = []
        self.admissions: dict[str, Admission] = {}  # without their tokens
        self.dumps: dict[tuple[int, int], Path] = {}  # by step and rank
        self._numbers: dict[str, int] = {}
        self._chunks: list[Rows] = [np.empty(0, ROW)]
        with tempfile.TemporaryFile() as self._spool:
            self._read(watch)
            self._spool.flush()
            self.rows = np.concatenate(self._chunks)
            shape = len(self.rows), len(self.layout.checkpoints)
            self.cells: Cells = np.memmap(self._spool, CELL, "r", shape=shape) if all(shape) else np.zeros(shape, CELL)
        self._chunks.clear()

    def req_of(self, row: int) -> str:
        return self.reqs[int(self.rows["req"][row])]

    def ranks_of(self, row: int) -> tuple[int, ...]:
        """Those of its replica that have a file."""
        ranks = next(ranks for ranks in self.run.replicas if self.rows["rank"][row] in ranks)
        return tuple(rank for rank in ranks if rank in self.run.pieces)

    def holders(self, row: int, name: str) -> list[tuple[int, int]]:
        """The rank and the column of each piece of a row's checkpoint."""
        return self.layout.holders(self.ranks_of(row), int(self.rows["view"][row])).get(self.layout.places[name], [])

    def pieces(self, row: int, name: str) -> Cells:
        """A row's checkpoint as its ranks recorded it, read again from their files."""
        step, index, found = int(self.rows["step"][row]), self.rows["index"][row], []
        for rank, column in self.holders(row, name):
            records = RankStream(self.run.pieces[rank], StepRange(step, step), decode, lambda loss: None)
            found += [cells_of(record)[index, column] for record, _ in records]
        return np.array(found, CELL)

    def _open(self) -> tuple[Run, Header]:
        tap = open_tap(self.source.path, thorough=self.source.whole)
        if (run := tap.choose(self.source.run)) is None:
            raise InputError(f"{self.source.path} holds no run: its files are empty")
        if run.header is None:
            raise InputError(f"{self.source.path} is a glm53 tap, which has no prefix keys: use `tapreport compare`")
        self.other_runs = [other for other in tap.runs if other is not run]
        for note in file_notes(tap, run):
            self.scratch.add_finding(note, INPUTS)
        return run, run.header

    def _read(self, watch: Callable[[Step], object] | None) -> None:
        def on_loss(rank: int, loss: Loss) -> None:
            if steps.overlaps(loss.step, loss.last_step):
                self.scratch.add_finding(recorder_error(rank, loss), INPUTS)

        steps = self.source.steps
        # From the start, as a request's tokens and settings are recorded only when it is admitted.
        read = replace(steps, first=None) if self.source.whole else steps
        streams = {
            r: RankStream(own, read, decode, partial(on_loss, r), skim=True) for r, own in self.run.pieces.items()
        }
        tokens = Tokens(Context(self.run, streams, self.scratch))
        for ranks in self.run.replicas:
            present = {rank: streams[rank] for rank in ranks if rank in streams}
            for rank in sorted(set(ranks) - present.keys()):
                self.scratch.add_finding(missing_rank(rank, self.other_runs), INPUTS)
            completeness = Completeness(self.scratch, list(present), steps)
            for moment in side_by_side(present):
                tokens.see(moment)
                admitted = moment.records[max(moment.records)].admitted  # only the last stage knows its sampler
                self.admissions.update((each.req, replace(each, tokens=[])) for each in admitted)
                if watch:
                    watch(moment.lead)
                if moment.step in steps:
                    completeness.see(moment)
                    self._add(moment)
            completeness.finish(present)

    def _add(self, moment: Moment[Step]) -> None:
        self.strip.add(moment.step, moment.records)
        steps = Batch.of(moment.records).steps
        wanted = np.flatnonzero(np.array([self.source.req in req for req in moment.lead.reqs])[moment.lead.row_owners])
        if not len(wanted):
            return
        for rank, step in steps.items():
            if step.dump:
                self.dumps[step.step, rank] = self.run.pieces[rank][0].path.parent / Path(step.dump).name
        rows, own = self._describe(steps)[wanted], {rank: cells_of(step)[wanted] for rank, step in steps.items()}
        seen = np.empty((0, len(rows)), np.uint64)
        for view, rank in sorted({self.layout.headers[r].coords.tp: r for r in reversed(steps)}.items()):
            cells = self.layout.whole(own, view)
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
        rows, owners = np.zeros(len(lead.rows), ROW), lead.row_owners
        rows["key"], rows["step"], rows["weights"], rows["index"] = lead.keys, lead.step, lead.weights, range(len(rows))
        rows["req"] = np.array([self._numbers[req] for req in lead.reqs])[owners]
        # Its place in the sequence, even if the position that the model was given is wrong.
        rows["pos"] = (lead.device_computed - lead.starts)[owners] + lead.rows
        rows["token"] = lead.tokens[lead.rows]
        rows["decode"], rows["sampled"], rows["argmax"] = ~lead.prefill[owners], -1, -1
        if samples := next((step.samples for step in steps.values() if step.samples), None):
            _, mine, theirs = np.intersect1d(lead.rows, samples.row, return_indices=True)
            for name, _ in _PICK:
                rows[name][mine] = getattr(samples, name)[theirs]
        return rows
