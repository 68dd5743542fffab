"""Collects the tokens that each request got."""

from tapreport.analyze.result.request_store import RequestStore
from tapreport.tap.format.records import AbruptEnd, Step

from .stream import BetweenSteps, StepGroup


def store_cut_off(store: RequestStore, rank: int, record: BetweenSteps) -> None:
    """The requests that were new in the step that an engine died in."""
    if isinstance(record, AbruptEnd):
        for request in record.admitted:
            store.admit(request, rank, record.step)


def store_tokens(store: RequestStore, group: StepGroup[Step]) -> None:
    rank, lead = next(iter(group.records.items()))
    last = group.records[max(group.records)]  # only the last stage knows its sampler
    for request in (last if last.reqs == lead.reqs and last.admitted else lead).admitted:
        store.admit(request, rank, group.step)
    step = next((step for step in group.records.values() if step.samples), lead)
    numbers = store.numbers(step.reqs, rank, group.step)
    if samples := step.samples:
        where = numbers[step.token_to_req[samples.row]], step.positions[samples.row]
        store.outputs.add(step.step, *where, samples.sampled, samples.gap, samples.logprob, samples.returned)
