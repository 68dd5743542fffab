"""Everything that grows with the tap lives in a temporary database, so that memory stays flat."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import orjson

from .clock import StepClock
from .finding import Finding
from .kinds import order_in_step, section_of
from .request_store import RequestStore
from .timelines import Lead

_ORDER = "note, step, stage, checkpoint, kind"
_SCHEMA = f"""
PRAGMA journal_mode = OFF;
CREATE TABLE findings ({_ORDER}, paired, body);
CREATE INDEX findings_in_order ON findings ({_ORDER});
CREATE TABLE pairs (body);
CREATE TABLE leads (body);
"""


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
    def __init__(self, replicas: Sequence[Sequence[int]] = (), started: float = 0.0) -> None:
        """The arguments are the run's, and give findings their times."""
        self.db = sqlite3.connect("")  # on disk, private, and deleted when it closes
        self.db.executescript(_SCHEMA)
        self.clock = StepClock(self.db, replicas, started)
        self.requests = RequestStore(self.db)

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
        for (body,) in self.db.execute(f"SELECT body FROM findings ORDER BY {_ORDER}, rowid"):
            yield self._finding(body)

    def findings_after(self, seen: int) -> tuple[list[Finding], int]:
        """Those that were added after the first `seen`, in order, and how many that makes."""
        query = f"SELECT body FROM findings NOT INDEXED WHERE rowid > ? ORDER BY {_ORDER}, rowid"
        findings = [self._finding(body) for (body,) in self.db.execute(query, (seen,))]
        return findings, seen + len(findings)

    def _finding(self, body: bytes) -> Finding:
        fields = orjson.loads(body)
        if fields["time"] is None:
            rank = next(iter(fields["ranks"] or ()), None) if fields["rank"] is None else fields["rank"]
            fields["time"] = self.clock.time_of(rank, fields["step"])
        return Finding.from_fields(fields)

    def edit_paired_findings(self, edit: Callable[[Finding], Finding]) -> None:
        """Replaces each finding about two twins."""
        last, query = 0, "SELECT rowid, body FROM findings WHERE paired AND rowid > ? ORDER BY rowid LIMIT 256"
        while rows := self.db.execute(query, (last,)).fetchall():
            for last, body in rows:
                edited = orjson.dumps(edit(self._finding(body)))
                self.db.execute("UPDATE findings SET body = ? WHERE rowid = ?", (edited, last))

    def count_findings(self) -> int:
        return int(self.db.execute("SELECT count(*) FROM findings").fetchone()[0])

    def add_pair(self, pair: PairStep) -> None:
        self.db.execute("INSERT INTO pairs VALUES (?)", (orjson.dumps(pair),))

    def pairs(self) -> Iterator[PairStep]:
        for (body,) in self.db.execute("SELECT body FROM pairs ORDER BY rowid"):
            yield PairStep(**orjson.loads(body))

    def add_lead(self, lead: Lead) -> None:
        self.db.execute("INSERT INTO leads VALUES (?)", (orjson.dumps(lead),))

    def leads(self) -> Iterator[Lead]:
        for (body,) in self.db.execute("SELECT body FROM leads ORDER BY rowid"):
            yield Lead(**orjson.loads(body))

    @property
    def size(self) -> int:
        """In bytes."""
        pages, size = (self.db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
        return int(pages * size)
