"""Judges each record of a rank's weights at the first step that used them."""

from collections import defaultdict
from collections.abc import Iterator

import orjson

from ....tap.record import Step
from ....tap.weights import KEY, Weighing
from ...asides import Aside
from ...findings import INPUTS, Coverage, Finding
from ...phrases import count, listed, ranks_named
from ...stream import Moment
from ...vote import vote
from ..base import Check, Context
from .changes import Change, judge_changes
from .wording import about

_BEFORE_ALL = INPUTS - 0.9


class LiveWeights(Check[Step]):
    ASIDES = (KEY,)

    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._headers, self._db = context.run.headers, context.scratch.db
        self._db.execute("CREATE TABLE weighings (pp, tp, version, rank, hashes, PRIMARY KEY (pp, tp, version))")
        self._new: dict[int, Weighing] = {}  # by rank, until a step uses it
        self._current: dict[int, Weighing] = {}
        self._said: set[tuple[str, str]] = set()
        self._unread: set[str] = set()
        self._wanted = False
        self._changes = 0

    def see_aside(self, aside: Aside) -> None:
        self._new[aside.rank] = aside.parse(Weighing.from_json)

    def see(self, moment: Moment[Step]) -> None:
        self._wanted = self._wanted or any(self.context.req in req for req in moment.lead.reqs)
        if not self._new or not (due := [rank for rank in moment.records if rank in self._new]):
            return
        step, new = moment.step, {rank: self._new.pop(rank) for rank in due}
        changes = {rank: Change(self._current[rank], new[rank]) for rank in new if rank in self._current}
        self._current |= new
        # A rank that the update never reached still has its old record, and its steps still have the old count.
        same = {r: w for r, s in moment.records.items() if (w := self._current.get(r)) and w.weights == s.weights}
        findings = (
            *self._nonfinite(new, step),
            *self._between_ranks(same | new, step),
            *self._between_replicas(new, step),
        )
        for finding in (*findings, *judge_changes(changes, step)):
            self.report(finding, _BEFORE_ALL)
        self.rows += sum(len(weighing.tensors) for weighing in new.values())
        self._changes += bool(changes)
        self._unread.update(name for weighing in new.values() for name in weighing.unread)

    def finish(self) -> None:
        """Weights that are not finite need no step to be a fault: the server may not have had a request yet."""
        for finding in self._nonfinite(self._new, None):
            self.report(finding, _BEFORE_ALL)

    def coverage(self) -> list[Coverage]:
        changes = f", at load and after {count(self._changes, 'change')}"
        detail = f"{count(self.rows, 'fingerprint')} of parameters and buffers{changes if self._changes else ''}"
        found = [Coverage.of("weights", self.rows * self._wanted, detail, "none were recorded for these steps")]
        if self._unread:
            found.append(Coverage("weight_tensors", False, reason=f"{listed(sorted(self._unread))}: not on the device"))
        return found

    def _unsaid(self, kind: str, names: list[str]) -> list[str]:
        names = [name for name in dict.fromkeys(names) if (kind, name) not in self._said]
        self._said.update((kind, name) for name in names)
        return names

    def _nonfinite(self, new: dict[int, Weighing], step: int | None) -> Iterator[Finding]:
        for buffer in (False, True):  # a buffer may be scratch space that nothing has written yet
            bad = {r: [w.name for w in each.tensors if w.nonfinite and w.buffer == buffer] for r, each in new.items()}
            if names := self._unsaid("nonfinite", [name for names in bad.values() for name in names]):
                ranks = [rank for rank in bad if names[0] in bad[rank]]
                yield about(
                    names,
                    "weights_nonfinite",
                    "note" if buffer else "fault",
                    f"{'buffers' if buffer else 'weights'} are not finite",
                    f"On {ranks_named(ranks)}, there are NaN or infinite values in {{}}.",
                    step=step,
                    rank=ranks[0],
                    ranks=ranks,
                    next=None if buffer else "run `tapreport weights scan` on the files that they came from",
                )

    def _between_ranks(self, weighings: dict[int, Weighing], step: int) -> Iterator[Finding]:
        hashes: dict[str, dict[int, str]] = defaultdict(dict)
        for rank, weighing in weighings.items():
            for weight in weighing.tensors:
                if weight.replicated:
                    hashes[weight.name][rank] = weight.hash
        splits = {name: split for name, by_rank in hashes.items() if (split := vote(by_rank))}
        if names := self._unsaid("ranks", list(splits)):
            split = splits[names[0]]
            message = f"Every rank should hold the same {{}}, but they differ: {split.sides()}."
            title, where = "ranks hold different weights", {"rank": split.odd_rank, "ranks": split.suspects}
            yield about(names, "weights_differ", "fault", title, message, step=step, **where)

    def _between_replicas(self, new: dict[int, Weighing], step: int) -> Iterator[Finding]:
        """Replicas are updated one by one, so only equal versions compare. They share out an MoE model's experts."""
        for rank, weighing in new.items():
            if (header := self._headers[rank]).sizes.dp == 1:
                continue
            mine = {w.name: w.hash for w in weighing.tensors if w.replicated or not (header.moe or w.moves)}
            key = header.coords.pp, header.coords.tp, repr((weighing.version, weighing.causes))
            self._db.execute("INSERT OR IGNORE INTO weighings VALUES (?, ?, ?, ?, ?)", (*key, rank, orjson.dumps(mine)))
            query = "SELECT rank, hashes FROM weighings WHERE pp = ? AND tp = ? AND version = ?"
            other, packed = self._db.execute(query, key).fetchone()
            theirs = orjson.loads(packed)
            if names := self._unsaid("ranks", [name for name in mine if theirs.get(name, mine[name]) != mine[name]]):
                message = f"After the same updates, {ranks_named([other, rank])} differ in {{}}."
                title = "replicas hold different weights"
                yield about(names, "weights_differ", "fault", title, message, step=step, ranks=[other, rank])
