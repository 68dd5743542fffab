"""Which of a tap's runs a report reads, and how their results become one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from tapreport.analyze.reader.runs import Run, Tap
from tapreport.analyze.result.finding import Verdict
from tapreport.analyze.result.phrases import listed
from tapreport.analyze.result.result import Result

from .cache.loads import shares_a_connector
from .query import Query

ALL_RUNS = "all"
_WORST_FIRST = (Verdict.FAULT, Verdict.INCONCLUSIVE, Verdict.CLEAN)


def choose_runs(tap: Tap, query: Query) -> list[Run]:
    """The latest first. A request or a time may be in any run, and a prefill server belongs with its decode server."""
    if query.run == ALL_RUNS or ((query.req or query.text or query.window) and query.run is None):
        return tap.runs[::-1]
    if (chosen := tap.choose(query.run)) is None:
        return []
    latest_by_folder = {run.segments[min(run.segments)][0].path.parent: run for run in tap.runs}
    partners = [run for run in latest_by_folder.values() if run is not chosen and shares_a_connector(run, chosen)]
    return [chosen, *partners * (query.run is None)]


def worst_of(results: dict[str, Result], searched: list[Run]) -> Result:
    """`results` are by run id. The runs that were `searched` for a request do not count as unread."""
    chosen = min(results, key=lambda run: _WORST_FIRST.index(results[run].verdict))
    result = results[chosen]
    others = {
        f"run {run}": f"{own.verdict.name.lower()}: {own.headline}{_chosen(own)}"
        for run, own in results.items()
        if run != chosen
    }
    return replace(
        result,
        facts={**result.facts, **others},
        other_runs={run: text for run, text in result.other_runs.items() if all(run != each.id for each in searched)},
        fields={
            **result.fields,
            "verdicts": {run: own.verdict.name.lower() for run, own in results.items()},
            "matches": _matches(results),
        },
    )


def _matches(results: dict[str, Result]) -> Iterator[dict[str, str]]:
    """The requests that were asked for, in every run."""
    for run, result in results.items():
        if result.timelines and result.timelines.is_chosen:
            yield from ({"run": run, "req": req} for req in result.timelines.requests())


def _chosen(result: Result) -> str:
    if not (result.timelines and result.timelines.is_chosen):
        return ""
    return f" ({listed(islice(result.timelines.requests(), 1000), 3)})"
