"""Gathers what `explain` needs to name a divergence's pattern."""

from dataclasses import replace

import numpy as np

from tapreport.tap.format.fingerprints import SUMS, Cells
from tapreport.tap.format.types import Floats, Ints
from tapreport.tap.noise.divergence import Divergence
from tapreport.tap.noise.floor import STORAGE_ERROR

from .comparison import RunComparison
from .patterns import Case, Others, Pattern, Side, borrowed, explain

_MOST_ROWS = 16
_REACH = 1 << 15  # rows before and after, in each run, that a row may have been taken from


def pattern_of(comparison: RunComparison, divergence: Divergence) -> tuple[Pattern | None, bool]:
    """The pattern, and whether dumps were there to look for it."""
    if comparison.pairs.checkpoints[divergence.checkpoint_index].discrete:
        return None, True
    sketched = _from_sketches(comparison, divergence.checkpoint_index, divergence.pairs[:_MOST_ROWS])
    dumped = divergence.pairs[comparison.distances.exact[divergence.pairs, divergence.checkpoint_index]][:_MOST_ROWS]
    if not len(dumped) or sketched.bad.nonfinite[0] or sketched.good.nonfinite[0]:
        return explain(sketched), False
    pattern = explain(_from_dumps(comparison, divergence.checkpoint_index, dumped))
    # The sketches reach every row of both runs, and the dumps only some.
    return (borrowed(sketched) or pattern if pattern is None or pattern.name == "rotated" else pattern), True


def _from_sketches(comparison: RunComparison, checkpoint_index: int, chosen: Ints) -> Case:
    pairs = comparison.pairs
    checkpoint = pairs.checkpoints[checkpoint_index]
    good, bad = (_side(cells[:, 0]) for cells in pairs.cells(chosen, slice(checkpoint_index, checkpoint_index + 1)))
    if (
        checkpoint.shards > 1
        and pairs.good.shard_map.checkpoints[pairs.good.shard_map.indices[checkpoint.name]].shards > 1
    ):
        good, bad = (
            replace(side, shards=_sketches(np.stack([recording.shards(row, checkpoint.name) for row in rows[chosen]])))
            for side, recording, rows in ((good, pairs.good, pairs.good_rows), (bad, pairs.bad, pairs.bad_rows))
        )
    noise = comparison.detector.floor.noise[chosen, checkpoint_index] + np.float64(STORAGE_ERROR)
    return Case(
        checkpoint, good, bad, noise, False, pairs.bad.header.sizes.tp, _others(comparison, checkpoint_index, chosen[0])
    )


def _from_dumps(comparison: RunComparison, checkpoint_index: int, chosen: Ints) -> Case:
    pairs = comparison.pairs
    checkpoint = pairs.checkpoints[checkpoint_index]
    good, bad = (
        Side.of(
            np.concatenate([vectors.get(row, checkpoint.name) for row in rows[chosen, None]]),
            checkpoint.masked,
            checkpoint.shards,
        )
        for vectors, rows in zip(comparison.vectors, (pairs.good_rows, pairs.bad_rows), strict=True)
    )
    noise = comparison.detector.floor.noise[chosen, checkpoint_index].astype(np.float64)
    return Case(checkpoint, good, bad, noise, True, pairs.bad.header.sizes.tp)


def _others(comparison: RunComparison, checkpoint_index: int, pair: int) -> Others:
    """The good run's rows with other prefixes, and those of the bad run that it lacks, such as a neighbour's."""
    pairs, name = comparison.pairs, comparison.pairs.checkpoints[checkpoint_index].name
    good, bad = pairs.good.around(pairs.good_rows[pair], _REACH), pairs.bad.around(pairs.bad_rows[pair], _REACH)
    is_own = np.array([req == pairs.bad.req_of(pairs.bad_rows[pair]) for req in bad.reqs])[bad.rows["req"]]
    unpaired = np.flatnonzero(~np.isin(bad.rows["key"], good.rows["key"]) & ~is_own)
    others = np.flatnonzero(good.rows["key"] != pairs.rows["key"][pair])
    own = _nearest(others, pairs.good.numbers[pairs.good_rows[pair]] - good.numbers[0])
    foreign = _nearest(unpaired, pairs.bad.numbers[pairs.bad_rows[pair]] - bad.numbers[0])

    def where(at: int) -> tuple[str, int]:
        if at >= len(own):
            return bad.req_of(foreign[at - len(own)]), int(bad.rows["pos"][foreign[at - len(own)]])
        # By the bad run's name for the request, where it has one.
        same = np.flatnonzero(bad.rows["key"] == good.rows["key"][own[at]])
        same = same[np.argsort(~is_own[same], kind="stable")]
        return bad.req_of(same[0]) if len(same) else good.req_of(own[at]), int(good.rows["pos"][own[at]])

    cells = [side.cells(rows, [name])[:, 0] for side, rows in ((good, own), (bad, foreign))]
    return Others(_sketches(np.concatenate(cells)), where)


def _nearest(rows: Ints, row: int) -> Ints:
    return rows[np.argsort(np.abs(rows - row), kind="stable")]


def _sketches(cells: Cells) -> Floats:
    return np.asarray(cells["sums"].astype(np.float64) / np.sqrt(SUMS))


def _side(cells: Cells) -> Side:
    norms, peaks = cells["norm"].astype(np.float64), cells["peak"].astype(np.float64)
    return Side(_sketches(cells), norms, peaks, cells["nonfinite"].astype(np.int64))
