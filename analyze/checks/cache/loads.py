"""What a KV connector loaded, against what this server or another one in the tap stored for the same tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.reader.runs import Run
from tapreport.analyze.reader.stream import BetweenSteps, RankStream, StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed, percent
from tapreport.tap.format.audit import SPAN_ROWS, SPAN_SUMS, CacheSpans
from tapreport.tap.format.hashing import digest
from tapreport.tap.format.records import Header, Step
from tapreport.tap.format.step_range import StepRange
from tapreport.tap.format.weights import WeightsRecord
from tapreport.tap.noise import limits
from tapreport.tap.noise.precision import Precision

from .wording import old_weights_caveat

_SCHEMA = """
CREATE TABLE stored_spans (key, layout, hashes, weights, sums, run, PRIMARY KEY (key, layout, hashes)) WITHOUT ROWID;
CREATE TABLE loaded_spans (step, rank, weights, body);
"""


@dataclass(frozen=True)
class _Load:
    """One request's loaded spans that have a stored counterpart. The arrays are [spans, layers, ...]."""

    positions: list[int]
    differs: NDArray[np.bool_]
    sums: NDArray[Any]
    stored_sums: NDArray[Any]
    runs: list[str]  # that stored them
    is_old: bool  # whether some are from other weights

    @property
    def first(self) -> tuple[int, int]:
        """The first span that differs, and its first such layer."""
        span = int(self.differs.any(1).argmax())
        return span, int(self.differs[span].argmax())

    @property
    def distance(self) -> float:
        """Of the median layer that differs."""
        if np.isfinite(self.sums).sum() != np.isfinite(self.stored_sums).sum():
            return np.inf
        pair = np.nan_to_num(np.array([self.sums - self.stored_sums, self.stored_sums])) * self.differs[..., None]
        error, size = np.sqrt(np.square(pair).sum((1, 3)))[:, self.differs.any(0)]
        return float(np.median(error / size.clip(min=1e-30)))

    @property
    def is_of_that_store(self) -> bool:
        """Another server's rounding would have spread to later layers. Here most of those kept their bits."""
        span, layer = self.first
        later = self.differs[span:, layer + 1 :]
        return bool(not later.size or later.mean() <= 0.5)


class LoadCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._db, self._headers = context.store.db, context.run.headers
        self._db.executescript(_SCHEMA)
        self._weights: dict[tuple[str, int], int] = {}  # a digest, by run and rank
        self._unread = self._unknown = 0
        self._on_old_weights: set[str] = set()

    def on_weights(self, rank: int, record: WeightsRecord) -> None:
        self._see_weights(self.context.run.id, rank, 0, record)

    def on_step(self, group: StepGroup[Step]) -> None:
        run = self.context.run.id
        for rank, step in group.records.items():
            for spans in self._store(run, self._headers[rank], step):
                if self.context.selects(spans.req or ""):
                    row = step.step, rank, self._weights.get((run, rank), 0), orjson.dumps(spans)
                    self._db.execute("INSERT INTO loaded_spans VALUES (?, ?, ?, ?)", row)
        if audit := group.first_rank.audit:
            self._unread += audit.counts.unspanned

    def finish(self) -> None:
        if not self._db.execute("SELECT 1 FROM loaded_spans").fetchone():
            return
        for run in self.context.other_runs:
            if shares_a_connector(run, self.context.run):
                self._read_stores(run)
        said: set[str | None] = set()
        counting = {header.coords.dp: rank for rank, header in reversed(self._headers.items())}.values()
        for step, rank, weights, body in self._db.execute("SELECT * FROM loaded_spans ORDER BY rowid").fetchall():
            spans = CacheSpans(**orjson.loads(body))
            load = self._compare(spans, self._headers[rank], weights)
            if rank in counting:
                self.rows += SPAN_ROWS * len(load.positions)
                self._unknown += SPAN_ROWS * (len(spans.arrays()[0]) - len(load.positions))
            if load.is_old:
                self._on_old_weights.add(str(spans.req))
            if load.differs.any() and spans.req not in said:
                finding = _explain(load, spans, self._headers[rank], step, self.context.run.id)
                self.report(finding, int(self.context.order.indices(rank)[spans.columns[load.first[1]]]))
                said.update([spans.req] * finding.decides)

    def caveat(self) -> str | None:
        return old_weights_caveat(len(self._on_old_weights))

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'cached row')} of new requests, against what was stored for the same tokens"
        found = [Coverage("kv loads", True, self.rows, detail=detail)] if self.rows else []
        for rows, why in (
            (self._unknown, "no tap here stored them with the same weights and layout: add the prefill server's"),
            (self._unread, f"they are in no whole span of {SPAN_ROWS}, or past the audit's budget"),
        ):
            if rows:
                found.append(Coverage("loaded rows", False, rows, reason=f"{count(rows, 'row')}: {why}"))
        return found

    def _see_weights(self, run: str, rank: int, step: int, record: BetweenSteps) -> None:
        if isinstance(record, WeightsRecord):
            hashes = [weight.hash for weight in record.tensors if not weight.moves]
            self._weights[run, rank] = digest(orjson.dumps(hashes)) >> 1

    def _store(self, run: str, header: Header, step: Step) -> Iterator[CacheSpans]:
        """Keeps the spans that the step wrote, and yields those that it loaded."""
        for spans in step.audit.spans if step.audit else ():
            if not all(0 <= column < len(header.checkpoints) for column in spans.columns):
                continue
            if spans.req is not None:
                yield spans
                continue
            layout, weights = _layout(header, spans), self._weights.get((run, header.rank), 0)
            self._db.executemany(
                "INSERT OR REPLACE INTO stored_spans VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (int(k), layout, h.tobytes(), weights, s.tobytes(), run)
                    for k, h, s in zip(*spans.arrays(), strict=True)
                ],
            )

    def _read_stores(self, run: Run) -> None:
        for rank, header in run.headers.items():
            on_weights = partial(self._see_weights, run.id, rank)
            steps: RankStream[Step] = RankStream(run.segments[rank], StepRange(), on_between_steps=on_weights)
            for step, _ in steps:
                list(self._store(run.id, header, step))

    def _compare(self, spans: CacheSpans, header: Header, weights: int) -> _Load:
        """A span may have been computed more than once. The closest of those counts."""
        query, layout = (
            "SELECT hashes, weights, sums, run FROM stored_spans WHERE key = ? AND layout = ?",
            _layout(header, spans),
        )
        positions, runs, differs, sums, is_old = [], [], [], [], False
        for number, (key, hashes, own_sums) in enumerate(zip(*spans.arrays(), strict=True)):
            stored = [
                (np.frombuffer(h, "<u4") != hashes, *rest) for h, *rest in self._db.execute(query, (int(key), layout))
            ]
            if stored := [each for each in stored if each[1] == weights or not each[0].any()]:
                wrong, its_weights, its_sums, run = min(stored, key=lambda each: int(each[0].sum()))
                # Another server's tap may not have its weights' record.
                is_old |= its_weights != weights and 0 not in (its_weights, weights)
                positions.append(spans.pos + number * SPAN_ROWS)
                runs.append(run)
                differs.append(wrong)
                sums.append([own_sums, np.frombuffer(its_sums, "<f2").reshape(own_sums.shape)])
        both = np.array(sums, np.float64).reshape(-1, 2, len(spans.columns), SPAN_SUMS)
        return _Load(
            positions, np.array(differs, bool).reshape(-1, len(spans.columns)), both[:, 0], both[:, 1], runs, is_old
        )


def shares_a_connector(run: Run, other: Run) -> bool:
    """Whether one of them may have loaded what the other stored."""
    headers = [each.header for each in (run, other) if each.header and each.header.engine.get("kv_connector")]
    return len(headers) == 2 and headers[0].dtype == headers[1].dtype


def _layout(header: Header, spans: CacheSpans) -> int:
    """Equal only where the same rows have the same bits."""
    shards = [(each.name, each.shard, each.shards) for each in (header.checkpoints[column] for column in spans.columns)]
    return (
        digest(repr((shards, header.engine.get("cache_dtype"), header.engine.get("attention_backend"))).encode()) >> 1
    )


def _explain(load: _Load, spans: CacheSpans, header: Header, step: int, run: str) -> Finding:
    (span, layer), distance = load.first, load.distance
    pos, checkpoint = load.positions[span], header.checkpoints[spans.columns[layer]]
    names = [header.checkpoints[spans.columns[place]].name for place in np.flatnonzero(load.differs[span])]
    source = "this server" if load.runs[span] == run else f"run {load.runs[span]}"
    message = (
        f"What {spans.req} was given for positions {pos} to {pos + SPAN_ROWS - 1} is not what {source} stored for "
        f"those tokens, in {listed(names, 4)}. That is so for {int(load.differs.any(1).sum()):,} of "
        f"{count(len(load.positions), 'span')} of {SPAN_ROWS} rows."
    )
    bound = Precision.of(header).widest_rounding
    where: dict[str, Any] = {"step": step, "rank": header.rank, "req": spans.req, "pos": pos}
    where |= {"layer": checkpoint.layer, "checkpoint": checkpoint.name}
    where["evidence"] = {"distance": distance, "noise": bound, "checkpoints": names, "stored_by": load.runs[span]}
    sizes = f"{message} They differ by {percent(distance)}, and rounding here stays under {percent(bound)}."
    advice = "turn off the KV connector: if the tokens are then right, it stores or loads wrongly"
    title = "a KV connector loaded other rows than were stored"
    if distance > max(limits.GROSS_LOAD, bound):
        return Finding("kv_changed", "fault", title, sizes, next=advice, **where)
    if load.is_of_that_store:
        return Finding("kv_changed", "fault", title, message, next=advice, **where)
    sizes += " Another server may have stored them, or the connector may compress."
    if distance > bound:
        return Finding("unexplained", "note", title, sizes, next=advice, missing_evidence=True, **where)
    return Finding("kv_changed", "note", "a KV connector loaded rows that are rounded differently", sizes, **where)
