"""The steps, requests and runs that a report did not look at: by the user's choice, or as the tap lacks them."""

from tapreport.analyze.reader.runs import ENDLESS, Run
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import listed, steps_named
from tapreport.analyze.result.store import ResultStore
from tapreport.analyze.result.timelines import Timeline, Timelines

from .query import Query


def left_out_by_query(query: Query, goes_on: bool, unsearched: list[Run]) -> list[Coverage]:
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


def left_out_by_recorder(run: Run, timelines: Timelines, store: ResultStore) -> list[Coverage]:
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
