"""The two rows that are compared, as `explain` needs them. B is taken to be the good one."""

from dataclasses import dataclass, replace

import numpy as np

from tapreport.analyze.diff.patterns import Case, Others, Pattern, Side, explain
from tapreport.analyze.reader.dump import Dump
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.roles import layer_in_name
from tapreport.tap.noise import limits

from .measure import Measure


@dataclass(frozen=True)
class RowPair:
    a: Dump
    i: int
    b: Dump
    j: int

    def checkpoint(self, name: str) -> Checkpoint:
        return self.a.declared.get(name) or Checkpoint(name, layer_in_name(name))

    def pattern(self, measure: Measure) -> Pattern | None:
        name, checkpoint = measure.checkpoint, self.checkpoint(measure.checkpoint)
        bad, good = self.a.matrix(name, [self.i]), self.b.matrix(name, [self.j])
        if measure.integer or bad is None or good is None:
            return None
        # A dump holds one rank's heads, and those are numbered from its first.
        heads = (checkpoint.heads or 0) // max(1, checkpoint.shards)
        own, tp = replace(checkpoint, heads=heads or None, shards=1), self.a.extra.get("tp")
        sides = Side.of(good, checkpoint.masked), Side.of(bad, checkpoint.masked)
        noise = np.array([measure.noise or limits.NOISE_WITHOUT_A_FLOOR])
        return explain(Case(own, *sides, noise, True, tp if isinstance(tp, int) else 1, self._others(name)))

    def _others(self, name: str) -> Others | None:
        """The rest of both dumps, but for twins of the row."""
        mine = self.a.rows[self.i]
        found = [
            (row, vector)
            for dump in (self.b, self.a)
            for index, row in enumerate(dump.rows)
            if any(row.get(field) != mine.get(field) for field in ("pos", "tok", "key"))
            and (vector := dump.matrix(name, [index])) is not None
        ]
        if not found:
            return None
        values = Side.of(np.concatenate([vector for _, vector in found])).values
        return Others(values, lambda at: (found[at][0]["req"], found[at][0]["pos"]))
