"""Which steps and requests of a run a query asks about."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tapreport.analyze.reader.replica import Replica
from tapreport.analyze.reader.runs import Run
from tapreport.analyze.reader.time_window import time_span
from tapreport.analyze.reader.tokenizer import find_decoder
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import count, listed, shortened, utc
from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.step_range import StepRange

from .formats import token_reader
from .query import Query
from .search import TextMatcher, at_most, ran_in, store_whole_requests

_NO_STEPS = StepRange(0, -1)
_NO_TOKENIZER = "--text needs the model's tokenizer.json: name it with --tokenizer, and install `tokenizers`"


@dataclass(frozen=True)
class Scope:
    run: Run
    store: ResultStore
    steps_by_rank: dict[int, StepRange]  # each replica counts its own, so they differ for a stretch of time
    # The requests that a search found, which has left them in the store. None: there was no search.
    among: dict[str, None] | None = None

    @property
    def steps(self) -> StepRange:
        """Those of all its replicas."""
        firsts, lasts = zip(
            *((own.first, own.last) for own in self.steps_by_rank.values() if own is not _NO_STEPS), strict=True
        )
        return StepRange(None if None in firsts else min(firsts), None if None in lasts else max(lasts))


def find_scopes(path: Path, runs: Sequence[Run], query: Query) -> tuple[list[Scope], list[Run]]:
    """One for each run that has something of what was asked for, and the runs whose text could not be searched."""
    timed = [(run, steps) for run in runs if (steps := _steps_by_rank(run, query)) is not None]
    if not timed:
        raise _no_such_time(path, runs, query)
    scopes, unsearched, searched = [], [], 0
    for run, by_rank in timed:
        store, among = ResultStore(run.replicas, run.started), None
        matcher = _matcher(run, query)
        if query.text and matcher is None:
            unsearched.append(run)
            continue
        if matcher or (query.req and query.window):
            for replica in Replica.all_of(run):
                store_whole_requests(store, replica, by_rank[replica.ranks[0]], token_reader(run))
            candidates = ran_in(store.requests, query.req, by_rank)
            among = at_most(req for req in candidates if not matcher or matcher.is_in(store.requests, req))
            searched += len(store.requests)
        if among or not matcher:
            scopes.append(Scope(run, store, by_rank, among))
    if not scopes:
        raise _no_such_text(path, query, searched, unsearched, len(timed))
    return scopes, unsearched


def _steps_by_rank(run: Run, query: Query) -> dict[int, StepRange] | None:
    """None if no step of the run is in the stretch of time."""
    if not query.window:
        return dict.fromkeys(run.segments, query.steps)
    found: dict[int, StepRange] = {}
    for replica in Replica.all_of(run):
        own = query.window.steps_of(replica)
        found |= dict.fromkeys(replica.ranks, _overlap(own, query.steps) if own else _NO_STEPS)
    return found if any(own is not _NO_STEPS for own in found.values()) else None


def _overlap(a: StepRange, b: StepRange) -> StepRange:
    first = max((end for end in (a.first, b.first) if end is not None), default=None)
    last = min((end for end in (a.last, b.last) if end is not None), default=None)
    return _NO_STEPS if first is not None and last is not None and first > last else StepRange(first, last)


def _matcher(run: Run, query: Query) -> TextMatcher | None:
    if not query.text or not (decode := find_decoder(run.header, query.tokenizer)):
        return None
    return TextMatcher(query.text, decode, find_decoder(run.header, query.tokenizer, skip_special=True) or decode)


def _no_such_time(path: Path, runs: Sequence[Run], query: Query) -> InputError:
    spans = {run.id: [own for each in Replica.all_of(run) if (own := time_span(each))] for run in runs[:8]}
    known = {run: f"{utc(min(own)[0])} to {utc(max(last for _, last in own))}" for run, own in spans.items() if own}
    steps = "" if query.steps == StepRange() else f" in {query.steps}"
    has = f"It has {listed(f'{span} in run {run}' for run, span in known.items())}" if known else "It has no timed step"
    return InputError(
        f"{path} has no step{steps} {query.window}. {has}", redacted=f"the tap has no step {query.window}"
    )


def _no_such_text(path: Path, query: Query, searched: int, unsearched: list[Run], runs: int) -> InputError:
    if len(unsearched) == runs:
        return InputError(_NO_TOKENIZER, redacted=_NO_TOKENIZER)
    narrowed = [f" whose id contains {query.req!r}"] * bool(query.req) + [f" {query.window}"] * bool(query.window)
    narrowed += [f" in steps {query.steps}"] * (query.steps != StepRange())
    message = (
        f"no request in {path}{''.join(narrowed)} has {shortened(query.text, 200)!r} in its prompt or its output. "
        f"The tap holds {count(searched, 'request')} there, and case matters"
    )
    if unsearched:
        message += f". Run {listed(run.id for run in unsearched)} was not searched: {_NO_TOKENIZER}"
    return InputError(message, redacted="no request that was searched has the text of --text")
