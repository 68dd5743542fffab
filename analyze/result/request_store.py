"""A run's requests on disk: their settings, prompts and outputs."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from tapreport.tap.format.records import NewRequest
from tapreport.tap.format.types import Ints

from .output_store import NO_POSITION, Output, OutputStore
from .prompt_store import PromptStore
from .timelines import Timeline, Token

_NONE = np.array(None)
_MOST_REMEMBERED = 1 << 14  # requests


@dataclass(frozen=True)
class StoredRequest:
    number: int
    req: str
    rank: int  # the first of its replica that recorded it
    step: int  # the first that was read of it


class RequestStore:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.execute("CREATE TABLE requests (id INTEGER PRIMARY KEY, req TEXT UNIQUE, rank, step, prompt, admission)")
        self._prompts, self.outputs = PromptStore(db), OutputStore(db)
        self._numbers: dict[str, int] = {}
        self._batch: tuple[list[str], Ints] = [], np.zeros(0, np.int64)  # the last, as the next is mostly the same

    def numbers(self, reqs: list[str], rank: int, step: int) -> Ints:
        """Requests are numbered from 1, as they first appear."""
        if reqs != self._batch[0]:
            known = self._numbers.get
            self._batch = reqs[:], np.array([known(req) or self._enter(req, rank, step) for req in reqs], np.int64)
        return self._batch[1]

    def admit(self, request: NewRequest, rank: int, step: int) -> None:
        """A preempted request is admitted again, and its first admission stands."""
        number = self._numbers.get(request.req) or self._enter(request.req, rank, step)
        prompt = self._prompts.add(request.tokens[: request.prompt_len])
        admission = msgspec.json.encode(replace(request, tokens=[]))
        query = "UPDATE requests SET prompt = ?, admission = ? WHERE id = ? AND prompt IS NULL"
        self._db.execute(query, (prompt, admission, number))

    def _enter(self, req: str, rank: int, step: int) -> int:
        if len(self._numbers) >= _MOST_REMEMBERED:
            self._numbers.clear()
        added = self._db.execute("INSERT OR IGNORE INTO requests (req, rank, step) VALUES (?, ?, ?)", (req, rank, step))
        self._numbers[req] = (added.rowcount and added.lastrowid) or self._number(req)
        return self._numbers[req]

    def __len__(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(id), 0) FROM requests").fetchone()[0])

    def __contains__(self, req: str) -> bool:
        return self._number(req) > 0

    def all(self, containing: str = "") -> Iterator[StoredRequest]:
        query = "SELECT id, req, rank, step FROM requests WHERE instr(req, ?) ORDER BY id"
        return (StoredRequest(*row) for row in self._db.execute(query, (containing,)))

    def ids(self, containing: str = "") -> Iterator[str]:
        query = "SELECT req FROM requests WHERE instr(req, ?) ORDER BY id"
        return (req for (req,) in self._db.execute(query, (containing,)))

    def by_number(self, number: int) -> StoredRequest:
        query = "SELECT id, req, rank, step FROM requests WHERE id = ?"
        return StoredRequest(*self._db.execute(query, (number,)).fetchone())

    def find(self, req: str) -> StoredRequest:
        """It must be here."""
        return self.by_number(self._number(req))

    def steps_of(self, request: StoredRequest) -> tuple[int, int]:
        """Its first step, and the last in which it got a token."""
        return request.step, int(self.outputs.get(request.number)["step"].max(initial=request.step))

    def admission(self, req: str) -> NewRequest | None:
        """Without its tokens. None if the step that admitted it was not read."""
        (body,) = self._db.execute("SELECT admission FROM requests WHERE req = ?", (req,)).fetchone() or (None,)
        return msgspec.json.decode(body, type=NewRequest) if body else None

    def prompt(self, req: str) -> Ints | None:
        (handle,) = self._db.execute("SELECT prompt FROM requests WHERE req = ?", (req,)).fetchone() or (None,)
        return self._prompts.get(handle) if handle else None

    def output(self, req: str) -> Output:
        return self.outputs.get(self._number(req))

    def timeline(self, req: str) -> Timeline:
        prompt, output = self.prompt(req), self.output(req)
        figures = (np.where(np.isnan(output[name]), _NONE, output[name]) for name in ("gap", "logprob", "returned"))
        pos = np.where(output["pos"] == NO_POSITION, _NONE, output["pos"])
        columns = (each.tolist() for each in (output["step"], pos, output["token"], *figures))
        return Timeline(req, None if prompt is None else prompt.tolist(), list(map(Token, *columns)))

    def first_difference(self, req: str, other: str, pos: int) -> tuple[int, int, int] | None:
        """The position and the two tokens where two requests that are twins at `pos` first sampled differently.

        None if they never did, or if a prompt parted them first.
        """
        (my_positions, *mine), (their_positions, *theirs) = self._after(req, pos), self._after(other, pos)
        shared, i, j = np.intersect1d(my_positions, their_positions, assume_unique=True, return_indices=True)
        for at in np.flatnonzero(mine[0][i] != theirs[0][j])[:1]:
            if mine[1][i[at]] and theirs[1][j[at]]:
                return int(shared[at]), int(mine[0][i[at]]), int(theirs[0][j[at]])
        return None

    def _after(self, req: str, pos: int) -> tuple[Ints, Ints, Ints]:
        """The later positions whose tokens are known, those tokens, and whether each was sampled."""
        prompt, output = self.prompt(req), self.output(req)[::-1]  # the last to be sampled at a position stands
        output = output[output["pos"] >= pos]
        given = np.arange(max(pos + 1, 0), 0 if prompt is None else len(prompt))
        tokens = np.concatenate([output["token"], given if prompt is None else prompt[given]])
        positions, first = np.unique(np.concatenate([output["pos"] + 1, given]), return_index=True)
        return positions, tokens[first], (first < len(output)).astype(np.int64)

    def _number(self, req: str) -> int:
        return int((self._db.execute("SELECT id FROM requests WHERE req = ?", (req,)).fetchone() or (0,))[0])


def final_tokens(output: Output) -> Output:
    """A preempted request may have sampled a position twice, and the later token stands."""
    positions = output["pos"]
    if (positions[1:] > positions[:-1]).all() or (positions == NO_POSITION).any():
        return output
    return np.asarray(output[::-1][np.unique(positions[::-1], return_index=True)[1]])
