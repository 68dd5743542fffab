"""The latest rows at which two computations of one request differ, which are judged together."""

from collections import deque
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.phrases import percent
from tapreport.tap.format.fingerprints import cells_of
from tapreport.tap.format.records import Step
from tapreport.tap.format.types import Floats, Matrix
from tapreport.tap.noise import limits
from tapreport.tap.noise.distance import Distances, usual_norms
from tapreport.tap.noise.divergence import Divergence, DivergenceDetector
from tapreport.tap.noise.floor import ComparedRows, Floor, medians
from tapreport.tap.noise.precision import Precision

T = TypeVar("T")

_KEPT_ROWS = max(limits.TOGETHER)  # after a window is judged, so that a run of rows may span two
_MOST_ROWS = 4 * _KEPT_ROWS
_SAMPLED_ROWS = 16  # of a step, for the usual norms
_SAMPLE_STEPS = 64  # for which those stand
_MOST_REMEMBERED = 64  # healthy windows


class WindowRow(NamedTuple, Generic[T]):
    distances: Distances  # of this row alone
    pos: int
    token: int
    decode: bool
    lockstep: bool
    place: T  # what its check needs to say where it is
    moved: float = np.nan  # if the two got other tokens: how far their best logits moved against each other


@dataclass(frozen=True)
class Judgement(Generic[T]):
    """What a window shows, at one of its rows and checkpoints."""

    row: WindowRow[T]
    checkpoint_index: int
    divergence: Divergence | None  # None: all of it is rounding, and this is its widest difference
    noise: float  # the floor there
    bound: float  # the most that is called rounding there, in a row alone
    rows: int  # that differ
    lead: tuple[float, float] | None = None  # a move of the best logits that decided it, and its bound

    @property
    def distance(self) -> Floats:
        return np.asarray(self.row.distances.distance[0], np.float64)

    @property
    def size(self) -> float:
        return float(self.distance[self.checkpoint_index])

    @property
    def is_fault(self) -> bool:
        return self.divergence is not None and self.divergence.certain


class RowWindow(Generic[T]):
    def __init__(self) -> None:
        self.rows: list[WindowRow[T]] = []
        self.drawn = 0  # of those rows
        self.dropped = 0
        self._last_copied: WindowRow[T] | None = None
        self.worst: Judgement[T] | None = None

    def so_far(self) -> "RowWindow[T] | None":
        """A copy to judge while this goes on gathering. None if it has had no row since the last."""
        if self.rows[-1] is self._last_copied:
            return None
        self._last_copied = self.rows[-1]
        return copy(self)

    @property
    def is_full(self) -> bool:
        return len(self.rows) >= _MOST_ROWS


class WindowJudge:
    """It learns the run's own rounding from the windows that it finds healthy."""

    def __init__(self, order: CheckpointOrder, heat: HeatMap | None) -> None:
        self._order, self._heat = order, heat
        self._discrete = np.array([each.discrete for each in order.checkpoints], bool)
        self._healthy: deque[Matrix] = deque(maxlen=_MOST_REMEMBERED)
        self._usual: dict[int, tuple[int, Floats]] = {}  # by rank: the step that they date from, and the norms

    def measure(
        self, rank: int, first: Sequence[tuple[Step, int]], second: Sequence[tuple[Step, int]], recent: Sequence[Step]
    ) -> Distances:
        """Over that rank's checkpoints. `recent` are its last few steps."""
        step = second[0][0].step
        if rank not in self._usual or not 0 <= step - self._usual[rank][0] < _SAMPLE_STEPS:
            sample = [(each.fingerprints, row) for each in recent for row in range(len(each.rows))[-_SAMPLED_ROWS:]]
            self._usual[rank] = step - _SAMPLE_STEPS * (len(sample) < _SAMPLED_ROWS), usual_norms(cells_of(sample))
        good, bad = (cells_of([(each.fingerprints, row) for each, row in side]) for side in (first, second))
        return Distances.between(good, bad, self._usual[rank][1], self._discrete[self._order.indices(rank)])

    def has_a_jump(self, distances: Distances, precision: Precision) -> list[bool]:
        """For each row, whether it may be a fault by itself, which is worth judging at once."""
        distance = np.nan_to_num(distances.distance, posinf=np.inf)
        before = np.zeros_like(distance)
        before[:, 1:] = np.maximum.accumulate(distance[:, :-1] * ~self._discrete[:-1], 1)
        floor = np.where(before > 0, before.clip(min=precision.rounding), precision.rounding * limits.ONSET)
        return list(((distance > limits.ALONE * floor) & ~(self._discrete & (before > 0))).any(1))

    def judge(self, window: RowWindow[T], precision: Precision, is_last: bool) -> Judgement[T]:
        """The worst that the window has shown so far."""
        rows = window.rows
        columns = (np.array([getattr(row, name) for row in rows]) for name in ("pos", "token", "decode", "lockstep"))
        compared, distances = (
            ComparedRows(np.zeros(len(rows), np.int64), *columns),
            Distances.joined([r.distances for r in rows]),
        )
        typical = (
            medians(known := np.array(self._healthy), ~np.isnan(known))
            if len(self._healthy) >= limits.FEWEST_TWINS
            else None
        )
        detector = DivergenceDetector(Floor.of(distances, self._order.checkpoints, compared, precision, typical))
        found = _judgement(window, detector, distances.distance)
        if window.worst is None or _severity(found) > _severity(window.worst):
            window.worst = found
        if self._heat:
            for row, bounds in list(zip(rows, detector.bounds(), strict=True))[window.drawn :]:
                self._heat.add(row.pos, row.distances.distance[0], np.where(self._discrete, np.inf, bounds))
        window.drawn = len(rows)
        if found.divergence is None and (is_last or window.is_full):
            error = detector.floor.error
            self._healthy.append(np.where((error > 0).any(0), medians(error, error > 0), np.nan))
        if window.is_full:
            window.dropped += len(rows) - _KEPT_ROWS
            window.rows, window.drawn = rows[-_KEPT_ROWS:], _KEPT_ROWS
        return replace(window.worst, rows=window.dropped + len(window.rows))


def _judgement(window: RowWindow[T], detector: DivergenceDetector, distance: Matrix) -> Judgement[T]:
    divergence, lead = next(iter(detector.divergences()), None), None
    moved = np.array([row.moved for row in window.rows])
    if divergence is None and len(wide := np.flatnonzero(moved > detector.floor.gap)):
        divergence = detector.wide_lead(int(wide[0]), moved[wide[0]])
        lead = float(moved[wide[0]]), float(detector.floor.gap[wide[0]])
    if divergence is None:
        sizes = np.where(np.isnan(detector.floor.error), -1, np.nan_to_num(distance, nan=-1))
        pair, checkpoint_index = map(int, np.unravel_index(sizes.argmax(), sizes.shape))
    else:
        divergence = detector.at_its_choice(divergence, distance)
        pair, checkpoint_index = int(divergence.pairs[0]), divergence.checkpoint_index
    figures = (
        detector.noise_at(pair, checkpoint_index),
        float(detector.bounds()[pair, checkpoint_index]),
    )
    return Judgement(window.rows[pair], checkpoint_index, divergence, *figures, len(window.rows), lead)


def _severity(judgement: Judgement[T]) -> tuple[bool, bool, float]:
    """Of two divergences the first stands, and of two that are rounding the wider."""
    return judgement.is_fault, judgement.divergence is not None, 0 if judgement.divergence else judgement.size


def within_rounding(judgement: Judgement[T]) -> str:
    """Says so only beside the bound."""
    return f"That is within rounding, which can reach {percent(judgement.bound)} there."
