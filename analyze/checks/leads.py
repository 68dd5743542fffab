"""Outputs that loop, or are far less likely than usual. A healthy model does both, so they never decide a verdict."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tapreport.analyze.result.output_store import NO_POSITION, Output
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.request_store import RequestStore, final_tokens
from tapreport.analyze.result.store import ResultStore
from tapreport.analyze.result.timelines import Lead
from tapreport.tap.format.hashing import GAMMA
from tapreport.tap.format.types import Ints

# A loop is so many repeats over so many tokens. Phrases, table rules and long numbers stay under both.
_LOOPS = {3: 32, 4: 24, 16: 16}
_CANDIDATE_PERIODS = 8

_FEWEST_TOKENS = 8  # in an output whose likelihood is judged
_LAST_TOKENS = 32  # judged by themselves too, as an output that goes wrong mostly stays so
_FEWEST_PEERS = 5
_MOST_PEERS = 2048
# An unlikely output's mean logprob is below its peers' median by all of these: nats, times that median, and deviations.
_NATS, _TIMES, _DEVIATIONS = 1.0, 1.0, 3.0
_DEVIATIONS_PER_MAD = 1.4826


@dataclass(frozen=True)
class _Usual:
    logprob: float
    bound: float

    @classmethod
    def of(cls, logprobs: list[float]) -> "_Usual":
        median = float(np.median(logprobs))
        deviation = _DEVIATIONS_PER_MAD * float(np.median(np.abs(np.array(logprobs) - median)))
        return cls(median, median - max(_NATS, -_TIMES * median, _DEVIATIONS * deviation))


def find_leads(store: ResultStore, chosen: Iterable[str]) -> None:
    """Adds them to `store`. What is usual comes from all its requests, at the same temperature if there are enough."""
    requests, usual = store.requests, cache(partial(_usual_by_temperature, store.requests))
    for req in chosen:
        output = final_tokens(requests.output(req))
        for kind, start, message, evidence in (*_looping(output), *_unlikely(output, usual, requests, req)):
            step, pos = int(output["step"][start]), int(output["pos"][start])
            where = step, None if pos == NO_POSITION else pos, store.clock.time_of(requests.find(req).rank, step)
            store.add_lead(Lead(kind, req, *where, message, evidence))


_Found = tuple[str, int, str, dict[str, float]]  # a kind, its first token's place in the output, a message, evidence


def _looping(output: Output) -> Iterator[_Found]:
    if loop := longest_loop(output["token"]):
        start, period, length = loop
        ending = ", up to its end" if start + length >= len(output) - 1 else ""
        message = f"its output loops: {count(period, 'token')}, {length // period:,} times over{ending}"
        yield "loop", start, message, {"period": period, "repeats": length // period, "length": length}


def longest_loop(tokens: Ints) -> tuple[int, int, int] | None:
    """Its start, its period and its length. The periods to try are the usual distances between equal runs of 4."""
    if len(tokens) < min(_LOOPS.values()):
        return None
    words = tokens.astype(np.uint64)
    pairs = words[:-1] * np.uint64(GAMMA) + words[1:]
    runs = pairs[:-2] * np.uint64(GAMMA**2 % 2**64) + pairs[2:]
    ordered = np.sort(runs)
    if np.count_nonzero(repeated := ordered[1:] == ordered[:-1]) < min(_LOOPS.values()) // 2:
        return None
    periods, times = np.unique(np.diff(np.argsort(runs, kind="stable"))[repeated], return_counts=True)
    loops = []
    for period in periods[np.argsort(-times, kind="stable")[:_CANDIDATE_PERIODS]].tolist():
        breaks = np.concatenate([[-1], np.flatnonzero(tokens[period:] != tokens[:-period]), [len(tokens) - period]])
        at = int(np.diff(breaks).argmax())
        length = int(breaks[at + 1] - breaks[at]) - 1 + period
        if any(length >= max(repeats * period, least) for repeats, least in _LOOPS.items()):
            loops.append((int(breaks[at]) + 1, period, length))
    return max(loops, key=lambda loop: (loop[2], -loop[1]), default=None)


def _unlikely(
    output: Output, get_usual: Callable[[], dict[float | None, _Usual]], requests: RequestStore, req: str
) -> Iterator[_Found]:
    if (found := _mean_logprob(output)) is None or found[0] >= -_NATS or not (usual := get_usual()):
        return
    (logprob, start), temperature = found, _temperature(requests, req)
    if logprob < (peers := usual.get(temperature, usual[None])).bound:
        tokens = f"{'last ' * bool(start)}{count(len(output) - start, 'token')}"
        heat = "" if temperature in usual else f", and few other requests have its temperature of {temperature:g}"
        message = (
            f"its {tokens} are unlikely: a mean logprob of {logprob:.1f}, where {peers.logprob:.1f} is usual{heat}"
        )
        yield "unlikely", start, message, {"logprob": logprob, "usual": peers.logprob, "length": len(output) - start}


def _mean_logprob(output: Output) -> tuple[float, int] | None:
    """Of the whole output or of its end, whichever is lower, and where that starts."""
    known = np.isfinite(output["logprob"])
    if len(logprobs := output["logprob"][known]) < _FEWEST_TOKENS:
        return None
    whole, end = float(logprobs.sum()) / len(logprobs), float(logprobs[-_LAST_TOKENS:].sum()) / _LAST_TOKENS
    return (whole, 0) if whole <= end else (end, int(np.flatnonzero(known)[-_LAST_TOKENS:][0]))


def _usual_by_temperature(requests: RequestStore) -> dict[float | None, _Usual]:
    """From an even sample. None stands for any temperature."""
    peers: dict[float | None, list[float]] = defaultdict(list)
    for number in range(1, len(requests) + 1, len(requests) // _MOST_PEERS + 1):
        if found := _mean_logprob(final_tokens(requests.outputs.get(number))):
            for temperature in {None, _temperature(requests, requests.by_number(number).req)}:
                peers[temperature].append(found[0])
    return {temperature: _Usual.of(own) for temperature, own in peers.items() if len(own) >= _FEWEST_PEERS}


def _temperature(requests: RequestStore, req: str) -> float | None:
    admission = requests.admission(req)
    temperature = admission.sampling.get("temperature") if admission else None
    return round(temperature, 1) if isinstance(temperature, int | float) else None
