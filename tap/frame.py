"""What the engine's thread hands to the writer for one step, and how it becomes a record."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .channel import Parcel
from .ledger.entry import Entry
from .mixing import Hashes, digest
from .prefixes import Prefixes
from .prints import RAW, Prints
from .record import Admission, Ints, Media, Samples, Step
from .rows import Batch, Plan

# How many of the best logits are kept. A pick is judged by its value, so ties among these are no miss.
TOP_LOGITS = 8


@dataclass(frozen=True)
class Arrival:
    admission: Admission
    embeddings: Tensor | None = None  # a prompt given as embeddings, on the host
    whole_prompt: bool = False  # whether every row may depend on all of the prompt

    def identified(self) -> Admission:
        """With digests of whatever else its rows depend on. Hashing is left to the writer's thread."""
        admission, inputs = self.admission, {}
        if self.embeddings is not None:
            inputs["embeddings"] = self.embeddings.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
        if self.whole_prompt:
            inputs["prompt"] = repr((admission.tokens[: admission.prompt_len], admission.media)).encode()
        digests = [Media(0, f"{name}:{digest(data):016x}") for name, data in inputs.items()]
        return replace(admission, media=digests + admission.media)


class Frame(NamedTuple):
    step: int
    time: float
    weights: int
    finished: list[str]
    arrivals: list[Arrival]
    batch: Batch
    plan: Plan
    numbers: Parcel
    vectors: Parcel | None  # None also when they were wanted and their ring was full
    entry: Entry | None  # None without a cache ledger


def assemble(frame: Frame, got: dict[str, NDArray[Any]], prefixes: Prefixes) -> tuple[Step, Hashes]:
    """The record, and the prefix key of every token. `got` is the parcel of numbers, whose arrays may be padded."""
    admitted = [arrival.identified() for arrival in frame.arrivals]
    prefixes.update(frame.finished, admitted)
    batch, total = frame.batch, int(frame.batch.counts.sum())
    tokens, positions = (got[name][:total].astype(np.int64) for name in ("tokens", "positions"))
    computed, seq_lens = (got[name][: len(batch.reqs)].astype(np.int64) for name in ("computed", "seq_lens"))
    slots = np.array([got[name][:total] for name in got if name.startswith("slots")], np.int64).reshape(-1, total)
    keys = prefixes.feed(batch.reqs, batch.counts, computed, tokens)
    step = Step(
        step=frame.step,
        time=frame.time,
        weights=frame.weights,
        finished=frame.finished,
        admitted=admitted,
        reqs=batch.reqs,
        counts=batch.counts,
        prefill=batch.prefill,
        host_computed=batch.computed,
        device_computed=computed,
        seq_lens=seq_lens,
        tokens=tokens,
        positions=positions,
        slots=slots,
        rows=frame.plan.rows,
        keys=keys[frame.plan.rows],
        prints=Prints.from_raw(got["prints"].view(RAW)[..., 0]),
        samples=_samples(got, batch, prefixes) if "sampled" in got else None,
    )
    return step, keys


def _samples(got: dict[str, NDArray[Any]], batch: Batch, prefixes: Prefixes) -> Samples:
    accepted = np.minimum(got["num_sampled"], batch.logit_counts)
    owners, nth = np.nonzero(np.arange(got["sampled"].shape[1]) < accepted[:, None])
    sampled = got["sampled"][owners, nth].astype(np.int64)
    ids, values = _top_logits(got, int(batch.logit_counts.sum()))
    sources = (np.cumsum(batch.logit_counts) - batch.logit_counts)[owners] + nth
    ids, values = ids[sources], values[sources]
    among_top = ids == sampled[:, None]
    place = np.where(among_top.any(1), among_top.argmax(1), -1)
    with np.errstate(invalid="ignore"):
        gap = values[:, 0] - values[:, 1]
        # JSON has no infinity, and a pick that was masked out is infinitely far behind.
        behind = np.minimum(values[:, 0] - values[np.arange(len(place)), place], np.finfo(np.float32).max)
    return Samples(
        row=(np.cumsum(batch.counts) - batch.logit_counts)[owners] + nth,
        sampled=sampled,
        argmax=ids[:, 0].copy(),
        runner_up=ids[:, 1].copy(),
        gap=gap,
        behind=np.where(np.isfinite(values[:, 0]), behind, np.nan),
        greedy=np.array([prefixes.is_greedy(req) for req in batch.reqs], bool)[owners],
    )


def _top_logits(got: dict[str, NDArray[Any]], rows: int) -> tuple[Ints, NDArray[Any]]:
    """The sampler may process the logits in several pieces. Unless it showed them all, none is used."""
    ids, values = ([got[name] for name in got if name.startswith(kind)] for kind in ("top_ids", "top_values"))
    if sum(map(len, ids)) == sum(map(len, values)) == rows > 0:
        return np.concatenate(ids), np.concatenate(values)
    return np.full((rows, 2), -1), np.full((rows, 2), np.nan, np.float32)
