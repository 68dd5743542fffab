"""Pairs the rows of two recordings by prefix key. Once the outputs differ, later rows have no partner."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tapreport.tap.format import roles
from tapreport.tap.format.fingerprints import Cells
from tapreport.tap.format.hashing import GAMMA
from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.types import Flags, Hashes, Ints

from .recording import Recording, Rows


@dataclass(frozen=True)
class Alignment:
    """Pairs of rows, by the bad run's request and then by position."""

    good: Recording
    bad: Recording
    good_rows: Ints
    bad_rows: Ints
    covered: int = 0  # of the bad run's rows, with those that repeat an earlier one bit for bit
    unpaired: int = 0

    @classmethod
    def of(cls, good: Recording, bad: Recording, among: Flags | None = None) -> Self:
        """`among` chooses of the bad run's rows."""
        partners = partners_in(good, bad.rows)
        among = np.ones(len(partners), bool) if among is None else among
        paired, unpaired = np.flatnonzero(among & (partners >= 0)), among & (partners < 0) & (bad.rows["view"] == 0)
        rows = bad.rows[paired]
        covered = int((rows["view"] == 0).sum())
        # A twin that repeats a row adds no evidence, and would count as if it did.
        identity = rows["key"] + rows["digest"] + rows["sampled"].astype(np.uint64) * np.uint64(GAMMA)
        paired = paired[np.unique(identity, return_index=True)[1]]
        rows = bad.rows[paired]
        paired = paired[np.lexsort((rows["step"], rows["pos"], rows["view"], rows["req"]))]
        return cls(good, bad, partners[paired], paired, covered, int(unpaired.sum()))

    @cached_property
    def checkpoints(self) -> list[Checkpoint]:
        """Those that both runs have and can compare, in the bad run's order."""
        shared = [each for each in self.bad.shard_map.checkpoints if each.name in self.good.shard_map.indices]
        drafts = self.good.header.speculative or self.bad.header.speculative  # a convolution's state holds them
        return [each for each in shared if not each.rescaled and not (drafts and each.role == roles.CONV)]

    @cached_property
    def rows(self) -> Rows:
        """The bad run's."""
        return np.asarray(self.bad.rows[self.bad_rows])

    def cells(self, pairs: slice | Ints, indices: slice = slice(None)) -> tuple[Cells, Cells]:
        """The good run's and the bad run's, [pairs, checkpoints]."""
        names = [each.name for each in self.checkpoints[indices]]
        return self.good.cells(self.good_rows[pairs], names), self.bad.cells(self.bad_rows[pairs], names)


def partners_in(good: Recording, rows: Rows) -> Ints:
    """For each of `rows`, the good run's row with its key, or -1. One after as many weight updates is preferred."""
    own = good.rows
    order = np.lexsort((own["view"], own["argmax"] < 0))  # a row with logits has more to compare
    partners = _find(own["key"], order, rows["key"])
    alike = _find(_with_weights(own), order, _with_weights(rows))
    return np.where(rows["key"] == 0, -1, np.where(alike >= 0, alike, partners))


def _with_weights(rows: Rows) -> Hashes:
    return np.asarray(rows["key"] + rows["weights"].astype(np.uint64) * np.uint64(GAMMA))


def _find(keys: Hashes, order: Ints, wanted: Hashes) -> Ints:
    """Where each of `wanted` first is among `keys`, when they are taken in `order`."""
    if not len(keys):
        return np.full(len(wanted), -1)
    known, first = np.unique(keys[order], return_index=True)
    at = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    return np.where(known[at] == wanted, order[first[at]], -1)
