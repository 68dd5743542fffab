"""Twins with one seed, the same settings and bit-identical logits get the same token."""

from typing import Any

import numpy as np
import orjson

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.tap.format import roles
from tapreport.tap.format.hashing import digest
from tapreport.tap.format.records import SURELY_ALLOWED, NewRequest, Samples, Step, has_role

from .base import Check, Context

_IRRELEVANT = ("max_tokens", "logprobs")


class SeedCheck(Check[Step]):
    """Drafts change how the random numbers are used, so a run that has them is left out."""

    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._db = context.store.db
        self._db.execute("CREATE TABLE seeded (id INTEGER PRIMARY KEY, req, step, token)")
        self._columns = {
            rank: int(logits.argmax())
            for rank, header in context.run.headers.items()
            if not header.speculative and (logits := has_role(header.checkpoints, roles.LOGITS)).any()
        }
        self._settings: dict[str, int] = {}  # a digest, for each live request that has a seed

    def warm_up(self, group: StepGroup[Step]) -> None:
        step = group.records[max(group.records)]
        for req in step.finished:
            self._settings.pop(req, None)
        self._settings.update((new.req, _digest(new)) for new in step.admitted if _is_seeded(new))

    def on_step(self, group: StepGroup[Step]) -> None:
        self.warm_up(group)
        rank = max(group.records)
        if self._settings and rank in self._columns and (samples := group.records[rank].samples):
            self._compare(group.records[rank], samples, rank)

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'token')} against a twin with the same seed and logits"
        return [Coverage("seeds", True, self.rows, detail=detail)] if self.rows else []

    def _compare(self, step: Step, samples: Samples, rank: int) -> None:
        if samples.allowed is None:
            return
        _, rows, places = np.intersect1d(step.rows, samples.row, return_indices=True)
        logits = step.fingerprints.hashes[rows, self._columns[rank]]
        usable = (samples.allowed[places] == SURELY_ALLOWED) & (logits != 0) & (step.keys[rows] != 0)
        for place, inputs in zip(places[usable].tolist(), (step.keys[rows] + logits)[usable].tolist(), strict=True):
            req, token = step.req_of(samples.row[place]), int(samples.sampled[place])
            if req not in self._settings:
                continue
            key = (inputs ^ self._settings[req]) >> 1
            if self._db.execute(
                "INSERT OR IGNORE INTO seeded VALUES (?, ?, ?, ?)", (key, req, step.step, token)
            ).rowcount:
                continue
            other, when, theirs = self._db.execute(
                "SELECT req, step, token FROM seeded WHERE id = ?", (key,)
            ).fetchone()
            if not (self.context.selects(req) or self.context.selects(other)):
                continue
            self.rows += 1
            if token != theirs:
                message = (
                    f"{req} got token {token}, and {other} got {theirs} in step {when}. They have the same seed, "
                    "settings and logits. The tap cannot tell which one is wrong."
                )
                pos, evidence = int(step.positions[samples.row[place]]), {"reason": "seed", "sampled": token}
                title, where = "twins with one seed got different tokens", (step.step, rank, req, pos)
                fields: dict[str, Any] = {
                    "other_req": other,
                    "last_good": "logits",
                    "evidence": evidence | {"other_step": when},
                }
                self.report(Finding("sampler", "fault", title, message, *where, **fields))


def _is_seeded(request: NewRequest) -> bool:
    return request.standard_sampler and not request.greedy and request.sampling.get("seed") is not None


def _digest(request: NewRequest) -> int:
    """Penalties tell the prompt from the output."""
    settings = {name: value for name, value in request.sampling.items() if name not in _IRRELEVANT}
    return digest(orjson.dumps([settings, request.prompt_len], option=orjson.OPT_SORT_KEYS))
