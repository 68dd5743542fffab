"""Collects the tokens that each request got."""

from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.records import Step

from .stream import StepGroup


def store_tokens(store: ResultStore, group: StepGroup[Step]) -> None:
    for request in group.first_rank.admitted:
        store.add_prompt(request.req, request.tokens[: request.prompt_len])
    step = next((step for step in group.records.values() if step.samples), None)
    if step and (samples := step.samples):
        reqs = [step.reqs[owner] for owner in step.token_to_req[samples.row].tolist()]
        columns = step.positions[samples.row].tolist(), samples.sampled.tolist(), samples.gap.tolist()
        logprobs = ([None] * len(reqs) if own is None else own.tolist() for own in (samples.logprob, samples.returned))
        store.add_sampled(step.step, zip(reqs, *columns, next(logprobs), next(logprobs), strict=True))
