"""`tapreport DIR`: runs every check over a run, in one pass."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.analyze.reader.gaps import file_notes
from tapreport.analyze.reader.missing_request import no_such_request
from tapreport.analyze.reader.run_reader import RunReader
from tapreport.analyze.reader.runs import Run, Tap, open_tap
from tapreport.analyze.reader.stream import BetweenSteps
from tapreport.analyze.reader.timelines import store_cut_off
from tapreport.analyze.reader.tokenizer import find_decoder
from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.errors import HiddenHeaderError
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.result import Result
from tapreport.analyze.result.store import ResultStore
from tapreport.analyze.result.timelines import Decode, Timelines

from .base import Context
from .formats import CheckedFormat, checks_for, token_reader
from .leads import find_leads
from .left_out import left_out_by_query, left_out_by_recorder
from .query import Query
from .request_facts import RequestFactsLog
from .response import UNSEEN, Decoders, ResponseCheck
from .run_choice import choose_runs, worst_of
from .runner import CheckRunner
from .scope import Scope, find_scopes
from .summary import StepSpan, report_result

_HEAT_CAPTION = "Twins against each other, ranks against each other, and non-finite values."


def build_report(path: Path, query: Query, formats: Sequence[CheckedFormat] = ()) -> Result:
    try:
        return _read_runs(path, open_tap(path, formats), query)
    except HiddenHeaderError:
        return _read_runs(path, open_tap(path, formats, thorough=True), query)


def _read_runs(path: Path, tap: Tap, query: Query) -> Result:
    if not (runs := choose_runs(tap, query)) and not (query.text or query.window):
        return _without_a_run(tap, query)
    scopes, unsearched = find_scopes(path, runs, query)
    results = {scope.run.id: _read(tap, scope, replace(query, steps=scope.steps), unsearched) for scope in scopes}
    if query.req:
        results = {run: own for run, own in results.items() if own.timelines and any(own.timelines.requests())}
    if not results:
        known = (req for scope in scopes for req in scope.store.requests.ids())
        raise no_such_request(query.req, path, scopes[0].steps, known)
    return worst_of(results, [run for run in runs if run not in unsearched])


def _without_a_run(tap: Tap, query: Query) -> Result:
    store, nothing = ResultStore(), [Coverage("steps", False, reason="no records")]
    for note in file_notes(tap, None):
        store.add_finding(note)
    timelines = Timelines(store.requests, query.req, find_decoder(None, query.tokenizer))
    return report_result(query, None, [], StepSpan(), nothing, store, timelines)


def _read(tap: Tap, scope: Scope, query: Query, unsearched: list[Run]) -> Result:
    def on_between_steps(rank: int, record: BetweenSteps) -> None:
        store_cut_off(store.requests, rank, record)
        runner.on_between_steps(rank, record)

    run, store, span = scope.run, scope.store, StepSpan()
    facts = RequestFactsLog(store, has_neighbours=bool(query.req or query.text) and not run.foreign)
    timelines = Timelines(store.requests, query.req, find_decoder(run.header, query.tokenizer), scope.among, facts.of)
    reader = RunReader(
        tap, run, store, scope.steps_by_rank, warm_up=True, on_between_steps=on_between_steps, draws=query.charts
    )
    heat = HeatMap(CheckpointOrder(run.headers).checkpoints, _HEAT_CAPTION) if query.charts else None
    context = Context(run, reader.streams, store, query.req, query.all_pairs, heat, reader.other_runs, scope.among)
    runner, store_tokens = CheckRunner(context, checks_for(run)), token_reader(run)
    for group in reader:
        if group.step not in scope.steps_by_rank[next(iter(group.records))]:
            runner.warm_up(group)
            continue
        span.add(group.step)
        runner.on_step(group)
        if scope.among is None:
            store_tokens(store, group)
        facts.on_step(context, group)
    for check in runner.checks:
        check.finish()
    for warning in dict.fromkeys(warning for header in run.headers.values() for warning in header.warnings):
        store.add_finding(Finding("recorder_warning", "note", "the recorder warned", f"{warning}."))
    store.edit_paired_findings(partial(_with_first_difference, store, timelines.decode))
    find_leads(store, timelines.requests())
    coverage = [each for check in runner.checks for each in check.coverage()] + _response(run, query, store)
    coverage += left_out_by_query(query, reader.goes_on, unsearched) + left_out_by_recorder(run, timelines, store)
    caveats = list(dict.fromkeys(filter(None, (check.caveat() for check in runner.checks))))
    result = report_result(query, run, reader.other_runs, span, coverage, store, timelines, caveats)
    return replace(result, heat=heat, strip=reader.strip)


def _response(run: Run, query: Query, store: ResultStore) -> list[Coverage]:
    if query.reply is None:
        return [UNSEEN]
    full, plain = (find_decoder(run.header, query.tokenizer, skip_special) for skip_special in (False, True))
    return ResponseCheck(query.reply, store, Decoders(full, plain) if full and plain else None).run()


def _with_first_difference(store: ResultStore, decode: Decode | None, finding: Finding) -> Finding:
    """Where two requests' outputs first differ is known only once the whole tap is read."""
    if not (found := store.requests.first_difference(str(finding.req), str(finding.other_req), finding.pos or 0)):
        return finding
    pos, *tokens = found
    mine, theirs = (json.dumps(decode([token]), ensure_ascii=False) if decode else token for token in tokens)
    sentence = f" Their outputs first differ at position {pos}: {finding.req} has {mine} against {theirs}."
    return replace(finding, message=finding.message + sentence, evidence=finding.evidence | {"tokens_part_at": pos})
