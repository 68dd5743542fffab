"""Judges each record of a rank's weights at the first step that used them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import orjson

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.checks.vote import vote
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed, ranks_named
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.tap.format.packed import true_dtypes
from tapreport.tap.format.records import Step
from tapreport.tap.format.weights import WeightsRecord

from .changes import Change, judge_changes


class LiveWeightsCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers, self._db = context.run.headers, context.store.db
        self._db.execute("CREATE TABLE weight_hashes (pp, tp, version, rank, hashes, PRIMARY KEY (pp, tp, version))")
        self._new: dict[int, WeightsRecord] = {}  # by rank, until a step uses it
        self._current: dict[int, WeightsRecord] = {}
        self._said: set[tuple[str, str]] = set()
        self._unread: set[str] = set()
        self._misread: set[str] = set()
        self._wanted = False
        self._changes = 0
        self._sends: dict[int, int] = {}  # by rank, as in `Change`
        self._adapters: set[str | None] = {None}

    def on_weights(self, rank: int, record: WeightsRecord) -> None:
        """An older recorder believed each tensor's dtype, and so counted healthy bytes as NaN."""
        misread = true_dtypes(record.tensors).keys() & {each.name for each in record.tensors if each.nonfinite}
        self._misread |= misread
        tensors = [replace(each, nonfinite=0) if each.name in misread else each for each in record.tensors]
        self._new[rank] = replace(record, tensors=tensors)

    def on_step(self, group: StepGroup[Step]) -> None:
        self._wanted = self._wanted or bool(self.context.wanted(group.first_rank).any())
        if (adapters := group.first_rank.adapters) and not self._adapters.issuperset(adapters.loaded):
            self._adapters.update(adapters.loaded)
            self._sends.clear()  # a trainer of adapters sends the same base weights each time
        if not self._new or not (due := [rank for rank in group.records if rank in self._new]):
            return
        step, new = group.step, {rank: self._new.pop(rank) for rank in due}
        changes = {
            rank: Change(self._current[rank], new[rank], self._sends.get(rank, 0))
            for rank in new
            if rank in self._current
        }
        for rank, record in new.items():  # an update may come before the first step
            self._sends[rank] = changes.get(rank, Change(record, record)).sends_after
        self._current |= new
        # A rank that the update never reached still has its old record, and its steps still have the old count.
        same = {r: w for r, s in group.records.items() if (w := self._current.get(r)) and w.weights == s.weight_version}
        findings = (
            *self._nonfinite(new, step),
            *self._between_ranks(same | new, step),
            *self._between_replicas(new, step),
        )
        for finding in (*findings, *judge_changes(changes, step)):
            self.report(finding)
        self.rows += sum(len(record.tensors) for record in new.values())
        self._changes += bool(changes)
        self._unread.update(name for record in new.values() for name in record.unread)

    def finish(self) -> None:
        """Weights that are not finite need no step to be a fault: the server may not have had a request yet."""
        for finding in self._nonfinite(self._new, None):
            self.report(finding)

    def coverage(self) -> list[Coverage]:
        changes = f", at load and after {count(self._changes, 'change')}"
        detail = f"{count(self.rows, 'fingerprint')} of parameters and buffers{changes if self._changes else ''}"
        found = [Coverage.of("weights", self.rows * self._wanted, detail, "none were recorded for these steps")]
        if self._unread:
            found.append(Coverage("weight_tensors", False, reason=f"{listed(sorted(self._unread))}: not on the device"))
        if self._misread:
            why = f"{listed(sorted(self._misread))}: recorded under another dtype, so NaN cannot be told"
            found.append(Coverage("weight_tensors", False, reason=why))
        return found

    def _unsaid(self, kind: str, names: list[str]) -> list[str]:
        names = [name for name in dict.fromkeys(names) if (kind, name) not in self._said]
        self._said.update((kind, name) for name in names)
        return names

    def _nonfinite(self, new: dict[int, WeightsRecord], step: int | None) -> Iterator[Finding]:
        for buffer in (False, True):  # a buffer may be scratch space that nothing has written yet
            bad = {r: [w.name for w in each.tensors if w.nonfinite and w.buffer == buffer] for r, each in new.items()}
            if names := self._unsaid("nonfinite", [name for names in bad.values() for name in names]):
                ranks = [rank for rank in bad if names[0] in bad[rank]]
                yield weights_finding(
                    names,
                    "weights_nonfinite",
                    "note" if buffer else "fault",
                    f"{'buffers' if buffer else 'weights'} are not finite",
                    f"On {ranks_named(ranks)}, there are NaN or infinite values in {{}}.",
                    step=step,
                    rank=ranks[0],
                    ranks=ranks,
                )

    def _between_ranks(self, records: dict[int, WeightsRecord], step: int) -> Iterator[Finding]:
        hashes: dict[str, dict[int, str]] = defaultdict(dict)
        for rank, record in records.items():
            for weight in record.tensors:
                if weight.replicated:
                    hashes[weight.name][rank] = weight.hash
        disagreements = {name: disagreement for name, by_rank in hashes.items() if (disagreement := vote(by_rank))}
        if names := self._unsaid("ranks", list(disagreements)):
            disagreement = disagreements[names[0]]
            message = f"Every rank should hold the same {{}}, but they differ: {disagreement.sides()}."
            title = "ranks hold different weights"
            where = {"rank": disagreement.odd_rank, "ranks": disagreement.suspects}
            yield weights_finding(names, "weights_differ", "fault", title, message, step=step, **where)

    def _between_replicas(self, new: dict[int, WeightsRecord], step: int) -> Iterator[Finding]:
        """Replicas are updated one by one, so only equal versions compare. They share out an MoE model's experts."""
        for rank, record in new.items():
            if (header := self._headers[rank]).sizes.dp == 1:
                continue
            mine = {w.name: w.hash for w in record.tensors if w.replicated or not (header.moe or w.moves)}
            key = header.coords.pp, header.coords.tp, repr((record.version, record.causes))
            self._db.execute(
                "INSERT OR IGNORE INTO weight_hashes VALUES (?, ?, ?, ?, ?)", (*key, rank, orjson.dumps(mine))
            )
            query = "SELECT rank, hashes FROM weight_hashes WHERE pp = ? AND tp = ? AND version = ?"
            other, packed = self._db.execute(query, key).fetchone()
            theirs = orjson.loads(packed)
            if names := self._unsaid("ranks", [name for name in mine if theirs.get(name, mine[name]) != mine[name]]):
                message = f"After the same updates, {ranks_named([other, rank])} differ in {{}}."
                title = "replicas hold different weights"
                yield weights_finding(names, "weights_differ", "fault", title, message, step=step, ranks=[other, rank])
