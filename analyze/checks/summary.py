"""What a report says of the run as a whole."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tapreport.analyze.reader.runs import Run
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.kinds import SECTIONS
from tapreport.analyze.result.phrases import count, listed, steps_named, utc
from tapreport.analyze.result.result import Result
from tapreport.analyze.result.store import PairStep, ResultStore
from tapreport.analyze.result.timelines import Timelines
from tapreport.analyze.result.verbosity import FULL, ONE_SCREEN
from tapreport.tap.format.step_range import StepRange

from .query import Query

_LIMIT = "finite values that are wrong in a request without a twin, or alike on every rank and twin"
_MOST_IN_FULL = 16  # requests


@dataclass
class StepSpan:
    """The steps that were read."""

    first: int | None = None
    last: int | None = None
    count: int = 0

    def add(self, step: int) -> None:
        self.first = step if self.first is None else min(self.first, step)
        self.last = max(self.last or step, step)
        self.count += 1


def report_result(
    query: Query,
    run: Run | None,
    other_runs: list[Run],
    span: StepSpan,
    checks: list[Coverage],
    store: ResultStore,
    timelines: Timelines,
    caveats: Sequence[str] = (),
) -> Result:
    """Its findings, pairs and timelines are read from the store as they are rendered."""
    ran, notes = sum(check.ran for check in checks), store.count_findings()
    steps = "no steps" if span.first is None or span.last is None else steps_named(span.first, span.last)
    foreign_headers = run.foreign_headers if run else {}
    is_decided = any(finding.decides for finding in islice(store, 1))
    return Result(
        store,
        checks,
        required=("response",) if query.reply else (),
        if_clean=", but ".join([f"{count(ran, 'check')} found no fault in {count(span.count, 'step')}", *caveats]),
        if_unchecked="nothing in the reply could be checked" if query.reply and ran else "nothing to check",
        hedge="no fault was found, but ",
        clean_place=count(notes, "note") if notes else "",
        remarks=[f"{caveat}." for caveat in caveats] if is_decided else [] if ran else [_why_nothing(query, span)],
        limit=_LIMIT + (": try `tapreport reference` or `diff`" if run and run.header else ""),
        facts={f"run {run.id}": f"{run.summary} · {steps}{_host(run)}"} if run else {},
        details=[f"rank {rank}: {json.dumps(own) if own else 'no header'}" for rank, own in foreign_headers.items()],
        other_runs={other.id: other.summary + _host(other) + _started(other) for other in reversed(other_runs)},
        timelines=timelines,
        leads=store.leads,
        sections=dict.fromkeys(SECTIONS, ()) | {"pairs": map(_pair_line, store.pairs())},
        verbosities=(FULL,) if _is_narrow(query, timelines) else ONE_SCREEN,
        fields={
            "run": run and _describe(run),
            "other_runs": [_describe(other) for other in other_runs],
            "steps": span,
            "pairs": store.pairs() if query.all_pairs else None,
            "tokens": (_tokens(timelines, req) for req in timelines.requests()),
            "leads": store.leads(),
        },
    )


def _is_narrow(query: Query, timelines: Timelines) -> bool:
    """Whether the user chose so little that all of it is printed. An hour's tokens are too many."""
    if query.text:
        return len(timelines.among or ()) <= _MOST_IN_FULL
    return bool(query.req) or (query.steps != StepRange() and not query.window)


def _why_nothing(query: Query, span: StepSpan) -> str:
    if span.count:
        return "Its steps hold no rows."
    if query.steps != StepRange():
        return f"The run has no step in {query.steps}."
    return "The tap was armed, but the server has run no request."


def _started(run: Run) -> str:
    return f" · {utc(run.started)}" if 0 < run.started < 1e11 else ""


def _host(run: Run) -> str:
    return f" · on {listed(hosts, 3)}" if (hosts := _hosts(run)) else ""


def _hosts(run: Run) -> list[str]:
    return list(dict.fromkeys(filter(None, (header.host for header in run.headers.values()))))


def _pair_line(pair: PairStep) -> str:
    other = pair.other_req + ("" if pair.other_step == pair.step else f" (step {pair.other_step})")
    result = f"first differs at {pair.first_diff}" if pair.first_diff else "identical"
    return f"step {pair.step} position {pair.pos}  {other} / {pair.req}: {result} ({pair.differing}/{pair.compared})"


def _describe(run: Run) -> dict[str, Any]:
    facts = run.describe() | {
        "started": run.started or None,
        "host": next(iter(_hosts(run)), None),
        "hosts": _hosts(run),
    }
    if run.foreign:
        return facts | {"format": run.foreign.name, "headers": list(run.foreign_headers.values())}
    return facts | {"format": "tapreport", "settings": run.header and run.header.settings}


def _tokens(timelines: Timelines, req: str) -> dict[str, Any]:
    timeline, decode, facts = timelines.of(req), timelines.decode, timelines.facts
    prompt_text = decode(timeline.prompt) if decode and timeline.prompt is not None else None
    text = decode([token.token for token in timeline.tokens]) if decode else None
    return {**vars(timeline), "prompt_text": prompt_text, "text": text, **(vars(facts(req)) if facts else {})}
