"""Everything that grows with the tap lives in a temporary database, so that memory stays flat."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from .finding import Finding
from .kinds import order_in_step, section_of
from .timelines import Timeline, Token

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE findings (note, step, stage, checkpoint, kind, paired, body);
CREATE TABLE pairs (body);
CREATE TABLE requests (id INTEGER PRIMARY KEY, req TEXT UNIQUE, prompt);
CREATE TABLE tokens (request, step, pos, token, gap, logprob, returned);
"""
_MOST_WAITING = 512
Figure = float | None


@dataclass(frozen=True)
class PairStep:
    """One comparison of two twin rows, for `--all-pairs`."""

    step: int
    pos: int | None
    req: str
    other_req: str
    other_step: int
    first_diff: str | None
    differing: int | None
    compared: int | None
    distance: float | None = None


class ResultStore:
    def __init__(self) -> None:
        self.db = sqlite3.connect("")  # on disk, private, and deleted when it closes
        self.db.executescript(_SCHEMA)
        # Tokens are many, so they go in by the batch, and are indexed only when they are first read.
        self._waiting: list[tuple[Any, ...]] = []
        self._ids: dict[str, int] = {}  # of the requests that the waiting tokens belong to

    def add_finding(self, finding: Finding, checkpoint_index: int | None = None, after: str | None = None) -> None:
        """The last two arguments are those of `order_in_step`."""
        order = (
            (finding.severity == "note") + (not finding.decides),
            finding.step,
            *order_in_step(finding.kind, checkpoint_index, after),
        )
        paired = section_of(finding.kind) == "pairs" and finding.req is not None and finding.other_req is not None
        self.db.execute("INSERT INTO findings VALUES (?, ?, ?, ?, ?, ?, ?)", (*order, paired, orjson.dumps(finding)))

    def __iter__(self) -> Iterator[Finding]:
        """The findings: faults first, the likeliest root cause at the head."""
        for (body,) in self.db.execute("SELECT body FROM findings ORDER BY note, step, stage, checkpoint, kind, rowid"):
            yield Finding(**orjson.loads(body))

    def edit_paired_findings(self, edit: Callable[[Finding], Finding]) -> None:
        """Replaces each finding about two twins."""
        last, query = 0, "SELECT rowid, body FROM findings WHERE paired AND rowid > ? ORDER BY rowid LIMIT 256"
        while rows := self.db.execute(query, (last,)).fetchall():
            for last, body in rows:
                edited = orjson.dumps(edit(Finding(**orjson.loads(body))))
                self.db.execute("UPDATE findings SET body = ? WHERE rowid = ?", (edited, last))

    def count_findings(self) -> int:
        return int(self.db.execute("SELECT count(*) FROM findings").fetchone()[0])

    def add_pair(self, pair: PairStep) -> None:
        self.db.execute("INSERT INTO pairs VALUES (?)", (orjson.dumps(pair),))

    def pairs(self) -> Iterator[PairStep]:
        for (body,) in self.db.execute("SELECT body FROM pairs ORDER BY rowid"):
            yield PairStep(**orjson.loads(body))

    def add_prompt(self, req: str, prompt: list[int]) -> None:
        self.db.execute("INSERT OR IGNORE INTO requests (req, prompt) VALUES (?, ?)", (req, orjson.dumps(prompt)))

    def add_sampled(self, step: int, sampled: Iterable[tuple[str, int | None, int, Figure, Figure, Figure]]) -> None:
        """Each is a request, and a `Token` from its `pos` on. NaN is stored as None."""
        known = self._ids.get
        self._waiting += [(known(req) or self._enter(req), step, *token) for req, *token in sampled]
        if len(self._waiting) >= _MOST_WAITING:
            self._flush()

    def _enter(self, req: str) -> int:
        self.db.execute("INSERT OR IGNORE INTO requests (req) VALUES (?)", (req,))
        (self._ids[req],) = self.db.execute("SELECT id FROM requests WHERE req = ?", (req,)).fetchone()
        return self._ids[req]

    def _flush(self) -> None:
        self.db.executemany("INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?)", self._waiting)
        self._waiting, self._ids = [], {}

    def _index_tokens(self) -> None:
        self._flush()
        self.db.execute("CREATE INDEX IF NOT EXISTS tokens_by_request ON tokens (request, pos)")

    def requests(self, containing: str) -> Iterator[str]:
        for (req,) in self.db.execute("SELECT req FROM requests WHERE instr(req, ?) ORDER BY id", (containing,)):
            yield req

    def timeline(self, req: str) -> Timeline:
        self._index_tokens()
        found = self.db.execute("SELECT id, prompt FROM requests WHERE req = ?", (req,)).fetchone()
        request, prompt = found or (None, None)
        query = "SELECT step, pos, token, gap, logprob, returned FROM tokens WHERE request = ? ORDER BY rowid"
        rows = self.db.execute(query, (request,))
        return Timeline(req, orjson.loads(prompt) if prompt else None, [Token(*row) for row in rows])

    def first_difference(self, req: str, other: str, pos: int) -> tuple[int, int, int] | None:
        """The position and the two tokens where two requests that are twins at `pos` first sampled differently.

        None if they never did, or if a prompt parted them first.
        """
        timelines = [self.timeline(each) for each in (req, other)]
        sampled = [{token.pos + 1: token.token for token in each.tokens if token.pos is not None} for each in timelines]
        mine, theirs = (dict(enumerate(each.prompt or ())) | own for each, own in zip(timelines, sampled, strict=True))
        at = next((at for at in sorted(mine.keys() & theirs.keys()) if at > pos and mine[at] != theirs[at]), None)
        return (at, mine[at], theirs[at]) if at is not None and all(at in own for own in sampled) else None
