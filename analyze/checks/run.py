"""`tapreport DIR`: runs every check over a run, in one pass."""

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
from tapreport.analyze.reader.missing_request import no_such_request
from tapreport.analyze.reader.run_reader import RunReader
from tapreport.analyze.reader.runs import ENDLESS, Run, Tap, open_tap
from tapreport.analyze.reader.stream import BetweenSteps
from tapreport.analyze.reader.timelines import store_tokens
from tapreport.analyze.reader.tokenizer import find_decoder
from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.errors import HiddenHeaderError
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import listed, steps_named
from tapreport.analyze.result.result import Result
from tapreport.analyze.result.store import ResultStore
from tapreport.analyze.result.timelines import Decode, Timeline, Timelines
from tapreport.tap.format.audit import AuditRecord
from tapreport.tap.format.records import AbruptEnd

from .base import Check, Context
from .query import Query
from .response import UNSEEN, Decoders, ResponseCheck
from .run_choice import choose_runs, worst_of
from .summary import StepSpan, report_result

_HEAT_CAPTION = "Twins against each other, ranks against each other, and non-finite values."


class CheckedFormat(ForeignFormat, Protocol):
    """Another recorder's format, with its own checks."""

    @property
    def checks(self) -> Sequence[type[Check[Any]]]: ...


def build_report(path: Path, query: Query, formats: Sequence[CheckedFormat] = ()) -> Result:
    try:
        return _read_runs(path, open_tap(path, formats), query)
    except HiddenHeaderError:
        return _read_runs(path, open_tap(path, formats, thorough=True), query)


def _read_runs(path: Path, tap: Tap, query: Query) -> Result:
    if not (runs := choose_runs(tap, query)):
        return _read(tap, None, query, ResultStore())
    stores = {run.id: ResultStore() for run in runs}
    results = {run.id: _read(tap, run, query, stores[run.id]) for run in runs}
    if query.req:
        results = {run: result for run, result in results.items() if any(stores[run].requests(query.req))}
    if not results:
        raise no_such_request(
            query.req, path, query.steps, (r for store in stores.values() for r in store.requests(""))
        )
    return worst_of(results, runs)


def _read(tap: Tap, run: Run | None, query: Query, store: ResultStore) -> Result:
    def on_between_steps(rank: int, record: BetweenSteps) -> None:
        for check in running:
            if isinstance(record, AuditRecord):
                check.on_audit(rank, record)
            elif isinstance(record, AbruptEnd):
                check.on_abrupt_end(rank, record)
            else:
                check.on_weights(rank, record)

    span, steps = StepSpan(), query.steps
    timelines = Timelines(store, query.req, find_decoder(run.header if run else None, query.tokenizer))
    if run is None:
        for note in file_notes(tap, run):
            store.add_finding(note)
        return report_result(query, None, [], span, [Coverage("steps", False, reason="no records")], store, timelines)
    read_from = steps.first and steps.first - 1  # the step before warms up the checks
    reader = RunReader(tap, run, store, steps, read_from, on_between_steps=on_between_steps, draws=query.charts)
    heat = HeatMap(CheckpointOrder(run.headers).checkpoints, _HEAT_CAPTION) if query.charts else None
    context = Context(run, reader.streams, store, query.req, query.all_pairs, heat, reader.other_runs)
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
    coverage = [each for check in running for each in check.coverage()] + _response(run, query, store)
    coverage += _left_out(query, reader.goes_on) + _removed(run, query, store)
    caveats = list(dict.fromkeys(filter(None, (check.caveat() for check in running))))
    result = report_result(query, run, reader.other_runs, span, coverage, store, timelines, caveats)
    return replace(result, heat=heat, strip=reader.strip)


def _response(run: Run, query: Query, store: ResultStore) -> list[Coverage]:
    if query.reply is None:
        return [UNSEEN]
    full, plain = (find_decoder(run.header, query.tokenizer, skip_special) for skip_special in (False, True))
    return ResponseCheck(query.reply, store, Decoders(full, plain) if full and plain else None).run()


def _with_first_difference(store: ResultStore, decode: Decode | None, finding: Finding) -> Finding:
    """Where two requests' outputs first differ is known only once the whole tap is read."""
    if not (found := store.first_difference(str(finding.req), str(finding.other_req), finding.pos or 0)):
        return finding
    pos, *tokens = found
    mine, theirs = (json.dumps(decode([token]), ensure_ascii=False) if decode else token for token in tokens)
    sentence = f" Their outputs first differ at position {pos}: {finding.req} has {mine} against {theirs}."
    return replace(finding, message=finding.message + sentence, evidence=finding.evidence | {"tokens_part_at": pos})


def _left_out(query: Query, goes_on: bool) -> list[Coverage]:
    first, last = query.steps.first or 1, query.steps.last
    parts = [steps_named(1, first - 1)] if first > 1 else []
    parts += [f"those after step {last}"] if goes_on else []
    left = [Coverage("steps", False, reason=f"--steps left {' and '.join(parts)} unchecked")] if parts else []
    if query.req:
        left.append(Coverage("requests", False, reason=f"--req left out those whose id lacks {query.req!r}"))
    return left


def _stretch_named(stretch: tuple[int, int]) -> str:
    return f"the steps from {stretch[0]} on" if stretch[1] == ENDLESS else steps_named(*stretch)


def _removed(run: Run, query: Query, store: ResultStore) -> list[Coverage]:
    """A tap that has wrapped is clean for the steps that it has, but not for a request that lost some of its own."""
    causes = {"VLLM_TAP_MAX_MB removed": run.removed, "`tapreport set --level off` left out": run.switched_off}
    by_cause = {cause: sorted({each for rank in run.segments for each in of(rank)}) for cause, of in causes.items()}
    if not (removed := [stretch for stretches in by_cause.values() for stretch in stretches]):
        return []
    gone = "; ".join(f"{cause} {listed(map(_stretch_named, own))}" for cause, own in by_cause.items() if own)
    for req in store.requests(query.req) if query.req else ():
        timeline = store.timeline(req)
        steps = [token.step for token in timeline.tokens]
        if timeline.prompt is None or any(first - 1 in steps or _began_in(timeline, last) for first, last in removed):
            message = f"{gone}, in which {req} may have run."
            store.add_finding(
                Finding("missing_steps", "note", "steps are missing", message, req=req, missing_evidence=True)
            )
    return [Coverage("steps", False, reason=gone)]


def _began_in(timeline: Timeline, last: int) -> bool:
    """Whether it was decoding already when recording resumed after step `last`."""
    first = next(iter(timeline.tokens), None)
    return first is not None and first.step > last and (first.pos or 0) >= len(timeline.prompt or ())
