"""Turns journal lines back into steps, which then have no fingerprinted rows. Bad input raises ValueError."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.audit import AuditCounts, AuditRecord, CacheSpans, Event
from tapreport.tap.format.codec import decode
from tapreport.tap.format.digests import RankDigest
from tapreport.tap.format.fingerprints import Fingerprints, unpack
from tapreport.tap.format.records import AdapterSlots, JournalEntry, NewRequest, Samples, Step
from tapreport.tap.format.types import Int

from .batch import BatchModel
from .columns import decode_column, unpack_ints
from .encoder import KEY, RETURNED_UNIT, finite_or_zero
from .prompts import PromptDecoder


class _Line(msgspec.Struct):
    """All but the integer columns."""

    row_hashes: str
    base: Int | None = None
    weights: Int | None = None
    finished: list[Int | str] = []
    admitted: list[dict[str, Any]] = []
    new: list[Int | str] = []
    gap: str | None = None
    logprob: str | None = None
    returned: str | None = None
    loaded: list[str | None] | None = None
    sampler_events: list[Event] | None = None
    adapter_events: list[Event] = []
    found: list[Event] = []
    untaken: list[Int] = []
    dump: str | None = None
    audit: list[Int] | None = None
    events: list[Event] = []
    spans: list[CacheSpans] = []


class JournalDecoder:
    """Give it one segment's lines in order."""

    def __init__(self, checkpoints: int) -> None:
        self._checkpoints = checkpoints
        self._none = Fingerprints(np.zeros((0, checkpoints), np.uint64), np.zeros((0, checkpoints), np.uint16), "")
        self._prompts, self._model = PromptDecoder(), BatchModel()
        self._step: int | None = None
        self._weights = 0
        self._request: dict[str, Any] = {}
        self._loaded: list[str | None] | None = None

    def decode(self, fields: dict[str, Any]) -> Step | None:
        """None if it builds on a line that this decoder has not had."""
        line, digest = decode(_Line, fields[KEY]), RankDigest.decode(fields)
        prompts = [self._prompts.decode(decode(tuple[Int, Int, Int, str], new["prompt"])) for new in line.admitted]
        if line.base is None:
            self._model, self._request, self._loaded, self._weights = BatchModel(), {}, None, 0
        elif line.base != self._step:
            return None
        self._step, model = digest.step, self._model
        self._weights = self._weights if line.weights is None else line.weights
        self._loaded = self._loaded if line.loaded is None else line.loaded
        finished = [req if isinstance(req, str) else model.names[req] for req in line.finished]
        model.finish(finished)
        admitted = [self._admit(changes, tokens) for changes, tokens in zip(line.admitted, prompts, strict=True)]
        model.name([req if isinstance(req, str) else admitted[req].req for req in line.new])
        columns: dict[str, NDArray[Any]] = {}

        def coder(name: str, predicted: NDArray[Any]) -> NDArray[Any]:
            columns[name] = decode_column(fields[KEY].get(name), predicted)
            return columns[name]

        model.code(coder, line.gap is not None, self._loaded is not None)
        reqs = list(map(model.names.__getitem__, columns["order"].tolist()))
        row_hashes, audit = unpack_ints(line.row_hashes), None
        if line.audit is not None:  # a later release may add counts
            counts = AuditCounts(*line.audit[: len(AuditCounts.__match_args__)])
            audit = AuditRecord(digest.step, counts, line.events, line.spans)
        if not len(reqs) == len(row_hashes) == len(digest.checks):
            raise ValueError("its digests do not match its batch")
        if not all(0 <= column < self._checkpoints for column in line.untaken):
            raise ValueError("it names a checkpoint that its header lacks")
        adapters = None
        if self._loaded is not None:
            adapters = AdapterSlots(columns["adapter_slots"].tolist(), self._loaded, line.adapter_events)
        return Step(
            step=digest.step,
            time=digest.time,
            weight_version=self._weights,
            finished=finished,
            admitted=admitted,
            reqs=reqs,
            counts=columns["counts"],
            prefill=columns["prefill"] != 0,
            host_computed=columns["host_computed"],
            device_computed=columns["device_computed"],
            seq_lens=columns["seq_lens"],
            tokens=columns["tokens"],
            positions=columns["positions"],
            slots=np.zeros((0, len(columns["tokens"])), np.int64),
            rows=np.zeros(0, np.int64),
            keys=np.zeros(0, np.uint64),
            fingerprints=self._none,
            samples=_samples(line, columns),
            dump=line.dump,
            audit=audit,
            adapters=adapters,
            found=line.found or None,
            journal=JournalEntry(digest, row_hashes, line.untaken),
        )

    def pass_over(self, fields: dict[str, Any]) -> None:
        """For a line before the keyframe that reading starts from: later prompts may refer to its own."""
        for new in decode(_Line, fields[KEY]).admitted:
            self._prompts.decode(decode(tuple[Int, Int, Int, str], new["prompt"]))

    def _admit(self, changes: dict[str, Any], tokens: NDArray[Any]) -> NewRequest:
        self._request = self._request | changes | {"tokens": []}
        if sampling := changes.get("sampling_changes"):
            self._request["sampling"] = self._request["sampling"] | sampling
        request = decode(NewRequest, self._request)
        self._model.admit(request.req, tokens)
        return NewRequest(**vars(request) | {"tokens": tokens.tolist()})


def _samples(line: _Line, columns: dict[str, NDArray[Any]]) -> Samples | None:
    if line.gap is None:
        return None
    shape, greedy = columns["row"].shape, columns["greedy"] != 0
    gap = unpack(line.gap, "<f2", shape).astype(np.float64)
    logprob = None if line.logprob is None else unpack(line.logprob, "<f4", shape).astype(np.float64)
    returned = None
    if logprob is not None and line.returned is not None:
        returned, has = np.full(shape, np.nan), columns["has_returned"] != 0
        returned[has] = finite_or_zero(logprob[has]) + unpack_ints(line.returned) * RETURNED_UNIT
    return Samples(
        row=columns["row"],
        sampled=columns["sampled"],
        argmax=columns["argmax"],
        runner_up=np.full(shape, -1),
        gap=np.where(np.isfinite(gap), gap, np.nan),  # as JSON has it
        logit_gap_to_best=np.where(greedy, columns["behind"].astype("<i4").view("<f4"), np.nan).astype(np.float64),
        greedy=greedy,
        logprob=None if logprob is None else np.where(np.isfinite(logprob), logprob, np.nan),
        returned=returned,
        allowed=None if logprob is None else columns["allowed"],
        returned_checked=None if returned is None else columns["returned_checked"] != 0,
        events=line.sampler_events,
    )
