"""Collects each request's timeline from the lowest rank."""

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.output_store import NO_POSITION
from tapreport.analyze.result.request_store import RequestStore

from .record import Glm53Step


def store_glm53_tokens(store: RequestStore, group: StepGroup[Glm53Step]) -> None:
    rank, step = next(iter(group.records.items()))
    positions = {row["req"]: row["pos"] for row in step.rows if row.get("pos") is not None}
    gaps = {sample["req"]: sample.get("gap") for sample in step.sample}
    sampled = [
        (req, positions.get(req, NO_POSITION), token, gaps.get(req))
        for req, fed in step.fed.items()
        for token in (fed if isinstance(fed, list) else [fed])
        if type(token) is int and abs(token) < 1 << 63
    ]
    if sampled:
        reqs, pos, tokens, gap = zip(*sampled, strict=True)
        numbers = store.numbers(list(reqs), rank, step.step)
        store.outputs.add(step.step, numbers, np.array(pos), np.array(tokens), np.array(gap, float), None, None)
