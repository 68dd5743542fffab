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
from tapreport.analyze.reader.runs import ENDLESS, Run, Tap, open_tap
from tapreport.analyze.reader.stream import BetweenSteps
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

from .base import Context
from .formats import CheckedFormat, checks_for, token_reader
from .leads import find_leads
from .query import Query
from .request_facts import RequestFactsLog
from .response import UNSEEN, Decoders, ResponseCheck
from .run_choice import choose_runs, worst_of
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
        for check in running:
            if isinstance(record, AuditRecord):
                check.on_audit(rank, record)
            elif isinstance(record, AbruptEnd):
                check.on_abrupt_end(rank, record)
            else:
                check.on_weights(rank, record)

    run, store, span, steps = scope.run, scope.store, StepSpan(), query.steps
    facts = RequestFactsLog(store, has_neighbours=bool(query.req or query.text) and not run.foreign)
    timelines = Timelines(store.requests, query.req, find_decoder(run.header, query.tokenizer), scope.among, facts.of)
    read_from = steps.first and steps.first - 1  # the step before warms up the checks
    reader = RunReader(tap, run, store, steps, read_from, on_between_steps=on_between_steps, draws=query.charts)
    heat = HeatMap(CheckpointOrder(run.headers).checkpoints, _HEAT_CAPTION) if query.charts else None
    context = Context(run, reader.streams, store, query.req, query.all_pairs, heat, reader.other_runs, scope.among)
    running = [check(context) for check in checks_for(run)]
    store_tokens = token_reader(run)
    for group in reader:
        if group.step not in steps:
            for check in running:
                check.warm_up(group)
            continue
        span.add(group.step)
        for check in running:
            check.on_step(group)
        if scope.among is None:
            store_tokens(store, group)
        facts.on_step(context, group)
    for check in running:
        check.finish()
    for warning in dict.fromkeys(warning for header in run.headers.values() for warning in header.warnings):
        store.add_finding(Finding("recorder_warning", "note", "the recorder warned", f"{warning}."))
    store.edit_paired_findings(partial(_with_first_difference, store, timelines.decode))
    find_leads(store, timelines.requests())
    coverage = [each for check in running for each in check.coverage()] + _response(run, query, store)
    coverage += _left_out(query, reader.goes_on, unsearched) + _removed(run, timelines, store)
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
    if not (found := store.requests.first_difference(str(finding.req), str(finding.other_req), finding.pos or 0)):
        return finding
    pos, *tokens = found
    mine, theirs = (json.dumps(decode([token]), ensure_ascii=False) if decode else token for token in tokens)
    sentence = f" Their outputs first differ at position {pos}: {finding.req} has {mine} against {theirs}."
    return replace(finding, message=finding.message + sentence, evidence=finding.evidence | {"tokens_part_at": pos})


def _left_out(query: Query, goes_on: bool, unsearched: list[Run]) -> list[Coverage]:
    first, last = query.steps.first or 1, query.steps.last
    parts = [steps_named(1, first - 1)] if first > 1 else []
    parts += [f"those after step {last}"] if goes_on else []
    flags = f"the time {query.window}" if query.window else "--steps"
    left = [Coverage("steps", False, reason=f"{flags} left {' and '.join(parts)} unchecked")] if parts else []
    if query.req:
        left.append(Coverage("requests", False, reason=f"--req left out those whose id lacks {query.req!r}"))
    if query.text:
        left.append(Coverage("requests", False, reason="--text left out those whose prompt and output lack the text"))
    if unsearched:
        why = f"run {listed(run.id for run in unsearched)} was not searched: its tokenizer is not on this machine"
        left.append(Coverage("runs", False, reason=why))
    return left


def _stretch_named(stretch: tuple[int, int]) -> str:
    return f"the steps from {stretch[0]} on" if stretch[1] == ENDLESS else steps_named(*stretch)


def _removed(run: Run, timelines: Timelines, store: ResultStore) -> list[Coverage]:
    """A tap that has wrapped is clean for the steps that it has, but not for a request that lost some of its own."""
    causes = {"VLLM_TAP_MAX_MB removed": run.removed, "`tapreport set --level off` left out": run.switched_off}
    by_cause = {cause: sorted({each for rank in run.segments for each in of(rank)}) for cause, of in causes.items()}
    if not (removed := [stretch for stretches in by_cause.values() for stretch in stretches]):
        return []
    gone = "; ".join(f"{cause} {listed(map(_stretch_named, own))}" for cause, own in by_cause.items() if own)
    for req in timelines.requests() if timelines.is_chosen else ():
        timeline = timelines.of(req)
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
