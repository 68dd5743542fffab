"""Reads a step's sampled tokens, and their rows' best logits, from its message."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.records import Samples
from tapreport.tap.format.scores import SCORE
from tapreport.tap.format.types import Ints
from tapreport.tap.messages.ring import Bytes
from tapreport.tap.messages.step import Batch, StepTensors

from .check import SampledLogits


def sampled_tokens(tensors: StepTensors, data: Bytes, batch: Batch) -> tuple[Samples | None, SampledLogits | None]:
    if tensors.sampled is None:
        return None, None
    token_ids, num_sampled = (slot.array(data) for slot in tensors.sampled)
    accepted = np.minimum(num_sampled, batch.num_logits)
    owners, nth = np.nonzero(np.arange(token_ids.shape[1]) < accepted[:, None])
    sampled = token_ids[owners, nth].astype(np.int64)
    ids, values = _top_logits(tensors, data, int(batch.num_logits.sum()))
    logit_rows = (np.cumsum(batch.num_logits) - batch.num_logits)[owners] + nth
    ids, values = ids.take(logit_rows, 0), values.take(logit_rows, 0)
    among_top = ids == sampled[:, None]
    column = np.where(among_top.any(1), among_top.argmax(1), -1)
    with np.errstate(invalid="ignore"):
        gap = values[:, 0] - values[:, 1]
        # JSON has no infinity, and a token that was masked out is infinitely far below the best.
        to_best = np.minimum(values[:, 0] - values[np.arange(len(column)), column], np.finfo(np.float32).max)
    samples = Samples(
        row=(np.cumsum(batch.num_scheduled_tokens) - batch.num_logits)[owners] + nth,
        sampled=sampled,
        argmax=ids[:, 0].copy(),
        runner_up=ids[:, 1].copy(),
        gap=gap,
        logit_gap_to_best=np.where(np.isfinite(values[:, 0]), to_best, np.nan),
        greedy=np.zeros(len(owners), bool),  # `SamplingChecker` knows the requests
    )
    if tensors.scores is None or tensors.raw_top_logits is None:
        return samples, None
    raw_ids, raw = (slot.array(data) for slot in tensors.raw_top_logits)
    if len(logit_rows) != len(raw):
        raw_ids, raw = raw_ids.take(logit_rows, 0), raw.take(logit_rows, 0)
    scores = tensors.scores.array(data).take(logit_rows, 0)
    scores[scores[:, 0] != sampled] = np.nan  # the token was replaced after it was scored
    slot = tensors.returned_logprobs
    returned = slot.array(data)[logit_rows] if slot else np.full(len(sampled), np.nan)
    figures = raw_ids, raw, ids, values.astype(np.float64), scores.view(SCORE)[:, 0], returned
    return samples, SampledLogits(*figures, slot is not None, tensors.vocab_size)


def _top_logits(tensors: StepTensors, data: Bytes, rows: int) -> tuple[Ints, NDArray[Any]]:
    """The sampler may process the logits in several chunks. Unless it showed them all, none is used."""
    ids = [slot.array(data) for slot, _ in tensors.top_logits]
    if sum(map(len, ids)) == rows > 0:
        return np.concatenate(ids), np.concatenate([slot.array(data) for _, slot in tensors.top_logits])
    return np.full((rows, 2), -1), np.full((rows, 2), np.nan, np.float32)
