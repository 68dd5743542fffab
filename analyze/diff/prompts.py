"""The requests whose prompt the other run was never given, and where it first differs from the nearest one there."""

import hashlib
import sqlite3
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.result.request_store import RequestStore, final_tokens
from tapreport.tap.format.types import Ints

from .recording import Recording

_MOST_NAMED = 3
_MOST_LISTED = 1000
_NEAREST = (
    "SELECT tokens, req FROM theirs WHERE tokens < ? ORDER BY tokens DESC, req DESC LIMIT 1",
    "SELECT tokens, req FROM theirs WHERE tokens >= ? ORDER BY tokens, req LIMIT 1",
)


@dataclass(frozen=True)
class Unpartnered:
    req: str
    pos: int  # at which its prompt first differs from the nearest, or that one ends
    nearest: str | None


@dataclass(frozen=True)
class Prompts:
    """One run's distinct prompts."""

    label: str
    total: int
    alone: int
    first_alone: list[Unpartnered]

    @classmethod
    def of(cls, recording: Recording, other: Recording) -> "Prompts":
        """A prompt has a partner if a request of the other run began with it, in its prompt or its output."""
        db, store, first_alone = sqlite3.connect(""), recording.store.requests, []
        db.executescript("CREATE TABLE theirs (tokens, req); CREATE TABLE seen (digest PRIMARY KEY) WITHOUT ROWID")
        theirs = other.store.requests
        db.executemany("INSERT INTO theirs VALUES (?, ?)", ((_sortable(_sequence(theirs, r)), r) for r in theirs.ids()))
        db.execute("CREATE INDEX in_order ON theirs (tokens, req)")
        total = alone = 0
        for each in store.all(recording.source.req):
            prompt = store.prompt(each.req)
            if prompt is None or not len(prompt) or not recording.source.steps.overlaps(*store.steps_of(each)):
                continue
            tokens = _sortable(prompt)
            if not db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (hashlib.sha1(tokens).digest(),)).rowcount:
                continue
            total += 1
            near = [row for query in _NEAREST for row in db.execute(query, (tokens,))]
            pos, nearest = max(((_shared(tokens, own), name) for own, name in near), default=(0, None))
            alone += pos < len(prompt)
            if pos < len(prompt) and alone <= _MOST_LISTED:
                first_alone.append(Unpartnered(each.req, pos, nearest))
        return cls(recording.label, total, alone, first_alone)

    @property
    def summary(self) -> str:
        return f"{self.alone:,} of {self.label}'s {count(self.total, 'prompt')}"

    def note(self, decides: bool) -> Finding:
        first, places = (
            self.first_alone[0],
            [f"{e.req} leaves {e.nearest} at position {e.pos}" for e in self.first_alone if e.nearest],
        )
        message = f"{self.summary} {'has' if self.alone == 1 else 'have'} no partner, and only rows up to where "
        message += (
            f"the prompts first differ are compared: {listed(places, _MOST_NAMED + 1) or 'the other run has none'}."
        )
        where: dict[str, Any] = {
            "req": first.req,
            "pos": first.pos,
            "evidence": {"requests": self.first_alone},
            "missing_evidence": decides,
        }
        return Finding("no_partner", "note", f"prompts of {self.label} have no partner", message, **where)


def _sequence(store: RequestStore, req: str) -> Ints:
    prompt, output = store.prompt(req), final_tokens(store.output(req))
    if prompt is None:
        return np.asarray(output["token"])
    return np.concatenate([prompt, output["token"][output["pos"] >= len(prompt) - 1]])


def _sortable(tokens: Ints) -> bytes:
    return tokens.astype(">u4").tobytes()


def _shared(a: bytes, b: bytes) -> int:
    """How many tokens two sequences start with alike."""
    length = min(len(a), len(b)) // 4
    differs = np.frombuffer(a, np.uint32, length) != np.frombuffer(b, np.uint32, length)
    return int(differs.argmax()) if differs.any() else length
