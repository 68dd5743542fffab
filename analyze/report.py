"""Runs every check over one run of a tap, in one pass."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..tap.record import Loss
from ..tap.steps import StepRange
from . import checks, glm53
from .asides import Aside
from .charts import HeatMap, Strip
from .checks.base import Check, Context
from .checks.order import Order
from .completeness import Completeness, file_notes, missing_rank, recorder_error
from .errors import HiddenHeader
from .findings import INPUTS, Coverage, Finding, Verdict
from .lines import parse_line
from .phrases import steps_named
from .runs import Run, Tap, open_tap
from .scratch import Scratch, Timeline
from .stream import RankStream, side_by_side
from .tokenizer import Decode, find_decoder

_HEAT_CAPTION = "Twins against each other, ranks against each other, and non-finite values."


@dataclass(frozen=True)
class Query:
    steps: StepRange = StepRange()  # noqa: RUF009 (it is frozen)
    req: str = ""
    run: str | None = None
    all_pairs: bool = False
    tokenizer: str | None = None
    charts: bool = False


@dataclass
class Span:
    """The steps that were read."""

    first: int | None = None
    last: int | None = None
    count: int = 0

    def add(self, step: int) -> None:
        self.first = step if self.first is None else min(self.first, step)
        self.last = max(self.last or step, step)
        self.count += 1


@dataclass(frozen=True)
class Report:
    """Its findings, pairs and timelines are read from the scratch database as they are rendered."""

    query: Query
    run: Run | None
    other_runs: list[Run]
    span: Span
    checks: list[Coverage]
    scratch: Scratch
    decode: Decode | None = None
    heat: HeatMap | None = None
    strip: Strip | None = None

    @cached_property
    def verdict(self) -> Verdict:
        if self.cause and self.cause.severity == "fault":
            return Verdict.FAULT
        return Verdict.CLEAN if not self.cause and any(check.ran for check in self.checks) else Verdict.INCONCLUSIVE

    @cached_property
    def cause(self) -> Finding | None:
        """The finding that decides the verdict: the first fault, or else the first gap in the evidence."""
        return next(self.findings(lambda finding: finding.severity == "fault" or finding.missing_evidence), None)

    def findings(self, keep: Callable[[Finding], bool] | None = None) -> Iterator[Finding]:
        return map(self._with_parting, filter(keep, self.scratch.findings()))

    def timelines(self) -> Iterator[Timeline]:
        return map(self.scratch.timeline, self.scratch.requests(self.query.req))

    def _with_parting(self, finding: Finding) -> Finding:
        """Where twins' tokens part is known only once the whole tap is read."""
        if finding.req is None or finding.other_req is None:
            return finding
        if not (parting := self.scratch.parting(finding.req, finding.other_req, finding.pos or 0)):
            return finding
        pos, *tokens = parting
        mine, theirs = (json.dumps(self.decode([t]), ensure_ascii=False) if self.decode else t for t in tokens)
        sentence = f" Their tokens part at position {pos + 1}: {finding.req} has {mine} against {theirs}."
        evidence = finding.evidence | {"tokens_part_at": pos + 1}
        return replace(finding, message=finding.message + sentence, evidence=evidence)


def build_report(path: Path, query: Query) -> Report:
    try:
        return _read(open_tap(path), query)
    except HiddenHeader:
        return _read(open_tap(path, thorough=True), query)


def _read(tap: Tap, query: Query) -> Report:
    scratch, span = Scratch(), Span()
    run = tap.choose(query.run)
    decode = find_decoder(run.header if run else None, query.tokenizer)
    for note in file_notes(tap, run):
        scratch.add_finding(note, INPUTS)
    if run is None:
        return Report(query, run, [], span, [Coverage("steps", False, reason="no records")], scratch)
    heat = HeatMap(Order(run.headers).checkpoints, _HEAT_CAPTION) if query.charts else None
    strip = Strip(rank for ranks in run.replicas for rank in ranks) if query.charts else None
    others = [other for other in tap.runs if other is not run]
    for rank in (rank for ranks in run.replicas for rank in ranks if rank not in run.pieces):
        scratch.add_finding(missing_rank(rank, others), INPUTS)
    coverage = _check_run(run, query, scratch, span, heat, strip)
    return Report(query, run, others, span, coverage, scratch, decode, heat, strip)


def _check_run(
    run: Run, query: Query, scratch: Scratch, span: Span, heat: HeatMap | None, strip: Strip | None
) -> list[Coverage]:
    def on_loss(rank: int, loss: Loss) -> None:
        if query.steps.overlaps(loss.step, loss.last_step):
            scratch.add_finding(recorder_error(rank, loss), INPUTS)

    def on_aside(aside: Aside) -> bool:
        readers = [check for check in running if not aside.fields.keys().isdisjoint(check.ASIDES)]
        for check in readers if max(aside.step, 1) in query.steps else ():
            check.see_aside(aside)
        return bool(readers)

    dialect: Any = checks if run.header else glm53
    parse = parse_line if run.header or heat else glm53.skim_line  # the heat map draws every hash
    steps = query.steps
    with_primer = replace(steps, first=steps.first - 1) if steps.first else steps
    streams: dict[int, RankStream[Any]] = {
        rank: RankStream(pieces, with_primer, dialect.decode, partial(on_loss, rank), on_aside, skim=True, parse=parse)
        for rank, pieces in sorted(run.pieces.items())
    }
    context = Context(run, streams, scratch, query.req, query.all_pairs, heat)
    running: list[Check[Any]] = [check(context) for check in dialect.CHECKS]
    for ranks in run.replicas:
        present = {rank: streams[rank] for rank in ranks if rank in streams}
        completeness = Completeness(scratch, list(present), steps)
        for moment in side_by_side(present):
            if moment.step not in steps:
                for check in running:
                    check.prime(moment)
                continue
            span.add(moment.step)
            completeness.see(moment)
            if strip:
                strip.add(moment.step, moment.records)
            for check in running:
                check.see(moment)
        completeness.finish(present)
    for check in running:
        check.finish()
    for warning in dict.fromkeys(warning for header in run.headers.values() for warning in header.warnings):
        scratch.add_finding(Finding("recorder_warning", "note", "the recorder warned", f"{warning}."), INPUTS)
    goes_on = any(stream.goes_on for stream in streams.values())
    return [coverage for check in running for coverage in check.coverage()] + _left_out(query, goes_on)


def _left_out(query: Query, goes_on: bool) -> list[Coverage]:
    first, last = query.steps.first or 1, query.steps.last
    parts = [steps_named(1, first - 1)] if first > 1 else []
    parts += [f"those after step {last}"] if goes_on else []
    left = [Coverage("steps", False, reason=f"--steps left {' and '.join(parts)} unchecked")] if parts else []
    if query.req:
        left.append(Coverage("requests", False, reason=f"--req left out those whose id lacks {query.req!r}"))
    return left
