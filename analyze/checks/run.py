"""`tapreport DIR`: runs every check over one run of a tap, in one pass."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from tapreport.analyze import checks
from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.analyze.reader.foreign import ForeignFormat
from tapreport.analyze.reader.gaps import file_notes
from tapreport.analyze.reader.run_reader import RunReader
from tapreport.analyze.reader.runs import Tap, open_tap
from tapreport.analyze.reader.stream import BetweenSteps
from tapreport.analyze.reader.timelines import store_tokens
from tapreport.analyze.reader.tokenizer import find_decoder
from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.errors import HiddenHeaderError
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import steps_named
from tapreport.analyze.result.result import Result
from tapreport.analyze.result.store import ResultStore
from tapreport.analyze.result.timelines import Decode, Timelines
from tapreport.tap.format.audit import AuditRecord

from .base import Check, Context
from .query import Query
from .summary import StepSpan, report_result

_HEAT_CAPTION = "Twins against each other, ranks against each other, and non-finite values."


class CheckedFormat(ForeignFormat, Protocol):
    """Another recorder's format, with its own checks."""

    @property
    def checks(self) -> Sequence[type[Check[Any]]]: ...


def build_report(path: Path, query: Query, formats: Sequence[CheckedFormat] = ()) -> Result:
    try:
        return _read(open_tap(path, formats), query)
    except HiddenHeaderError:
        return _read(open_tap(path, formats, thorough=True), query)


def _read(tap: Tap, query: Query) -> Result:
    def on_between_steps(rank: int, record: BetweenSteps) -> None:
        for check in running:
            if isinstance(record, AuditRecord):
                check.on_audit(rank, record)
            else:
                check.on_weights(rank, record)

    store, span, steps = ResultStore(), StepSpan(), query.steps
    run = tap.choose(query.run)
    timelines = Timelines(store, query.req, find_decoder(run.header if run else None, query.tokenizer))
    if run is None:
        for note in file_notes(tap, run):
            store.add_finding(note)
        return report_result(query, None, [], span, [Coverage("steps", False, reason="no records")], store, timelines)
    read_from = steps.first and steps.first - 1  # the step before warms up the checks
    reader = RunReader(tap, run, store, steps, read_from, on_between_steps=on_between_steps, draws=query.charts)
    heat = HeatMap(CheckpointOrder(run.headers).checkpoints, _HEAT_CAPTION) if query.charts else None
    context = Context(run, reader.streams, store, query.req, query.all_pairs, heat)
    running = [check(context) for check in (cast(CheckedFormat, run.foreign).checks if run.foreign else checks.CHECKS)]
    for group in reader:
        if group.step not in steps:
            for check in running:
                check.warm_up(group)
            continue
        span.add(group.step)
        for check in running:
            check.on_step(group)
        if not run.foreign:
            store_tokens(store, group)
    for check in running:
        check.finish()
    for warning in dict.fromkeys(warning for header in run.headers.values() for warning in header.warnings):
        store.add_finding(Finding("recorder_warning", "note", "the recorder warned", f"{warning}."))
    store.edit_paired_findings(partial(_with_first_difference, store, timelines.decode))
    coverage = [each for check in running for each in check.coverage()] + _left_out(query, reader.goes_on)
    result = report_result(query, run, reader.other_runs, span, coverage, store, timelines)
    return replace(result, heat=heat, strip=reader.strip)


def _with_first_difference(store: ResultStore, decode: Decode | None, finding: Finding) -> Finding:
    """Where two requests' outputs first differ is known only once the whole tap is read."""
    if not (found := store.first_difference(str(finding.req), str(finding.other_req), finding.pos or 0)):
        return finding
    pos, *tokens = found
    mine, theirs = (json.dumps(decode([token]), ensure_ascii=False) if decode else token for token in tokens)
    sentence = f" Their outputs first differ at position {pos + 1}: {finding.req} has {mine} against {theirs}."
    return replace(finding, message=finding.message + sentence, evidence=finding.evidence | {"tokens_part_at": pos + 1})


def _left_out(query: Query, goes_on: bool) -> list[Coverage]:
    first, last = query.steps.first or 1, query.steps.last
    parts = [steps_named(1, first - 1)] if first > 1 else []
    parts += [f"those after step {last}"] if goes_on else []
    left = [Coverage("steps", False, reason=f"--steps left {' and '.join(parts)} unchecked")] if parts else []
    if query.req:
        left.append(Coverage("requests", False, reason=f"--req left out those whose id lacks {query.req!r}"))
    return left
