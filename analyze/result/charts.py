"""What a page draws, gathered in bounded memory while a run is read."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tapreport.tap.format.records import Checkpoint
from tapreport.tap.format.types import Flags, Floats, Ints, Matrix

T = TypeVar("T")

MOST_COLUMNS = 128
_SAMPLES = 8
_UNSEEN = -1.0
_LARGEST_FINITE = 1e30


class Columns(Generic[T]):
    """Values along an axis of whole numbers. Columns double in width until the axis fits."""

    def __init__(self, merge: Callable[[T, T], T]) -> None:
        self._merge = merge
        self.values: dict[int, T] = {}
        self.width = 1
        self.ends: tuple[int, int] | None = None

    def reach(self, at: int) -> None:
        low, high = self.ends or (at, at)
        if self.ends and low <= at <= high:
            return
        self.ends = min(low, at), max(high, at)
        while self.ends[1] // self.width - self.ends[0] // self.width >= MOST_COLUMNS:
            narrow, self.values, self.width = self.values, {}, self.width * 2
            for column, value in narrow.items():
                self._put(column // 2, value)

    def add(self, at: int, value: T) -> None:
        self.reach(at)
        self._put(at // self.width, value)

    def spans(self) -> dict[int, tuple[int, int]]:
        """Each column's first and last number."""
        if self.ends is None:
            return {}
        (low, high), width = self.ends, self.width
        return {
            c: (max(low, c * width), min(high, (c + 1) * width - 1)) for c in range(low // width, high // width + 1)
        }

    def _put(self, column: int, value: T) -> None:
        self.values[column] = self._merge(self.values[column], value) if column in self.values else value


@dataclass(frozen=True)
class HeatCell:
    """The worst comparison in one cell of a heat map."""

    checkpoint: str
    distance: float
    noise: float


class HeatMap:
    """For each checkpoint and position, the comparison that stood highest above its noise."""

    def __init__(self, checkpoints: Iterable[Checkpoint], caption: str) -> None:
        """`checkpoints` are in execution order. `caption` says what was compared with what."""
        self.caption = caption
        self.checkpoints = list(checkpoints)
        self.columns: Columns[Floats] = Columns(_worse)  # each [score, apart, noise] by checkpoint
        self._indices = {checkpoint.name: index for index, checkpoint in enumerate(self.checkpoints)}
        self._identical: dict[int, bytes] = {}  # by column, the last flags that `add_identical` was given
        self._width = 1  # of the columns then

    def index_of(self, name: str, layer: int | None) -> int:
        """A checkpoint's index. A new one goes at the end."""
        if name not in self._indices:
            self._indices[name] = len(self.checkpoints)
            self.checkpoints.append(Checkpoint(name, layer))
        return self._indices[name]

    def add(self, pos: int, distance: ArrayLike, noise: ArrayLike) -> None:
        """One row's relative distance at each checkpoint, and the distance that rounding can reach there.

        In `distance`, 0 is identical, NaN is not compared and infinity is non-finite. `noise` may be one
        number. Infinity there means that no bound is known, and 0 that only hashes were compared.
        """
        cells = np.empty((3, len(self.checkpoints)))
        cells[1], cells[2] = distance, noise
        cells[0] = _scores(cells[1], cells[2])
        self.columns.add(int(pos), cells)

    def add_rows(self, positions: Ints, distance: Matrix, noise: Matrix) -> None:
        """As `add`, for [rows, checkpoints]."""
        for pos in (positions.min(), positions.max()) if len(positions) else ():
            self.columns.reach(int(pos))
        columns = positions // self.columns.width
        for column in np.unique(columns):
            rows = np.flatnonzero(columns == column)
            worst = rows[_scores(distance[rows], noise[rows]).argmax(0)], np.arange(distance.shape[1])
            self.add(positions[rows[0]], distance[worst], noise[worst])

    def samples(self, pos: int) -> bool:
        """Whether to measure a row that only follows from a known fault. A few in each column show it."""
        return pos % max(self.columns.width // _SAMPLES, 1) == 0

    def add_identical(self, pos: int, compared: Flags) -> None:
        """As `add` with distances of 0, and quick when the column shows that already, as in most of a long run."""
        self.columns.reach(pos := int(pos))
        if self._width != self.columns.width:
            self._identical, self._width = {}, self.columns.width
        if self._identical.get(pos // self._width) != (flags := compared.tobytes()):
            self._identical[pos // self._width] = flags
            self.add(pos, np.where(compared, 0, np.nan), 0)

    def cell(self, column: int, indices: Sequence[int]) -> HeatCell | None:
        cells = self.columns.values.get(column)
        if cells is None or not (known := [index for index in indices if index < cells.shape[1]]):
            return None
        worst = known[int(cells[0, known].argmax())]
        score, distance, noise = cells[:, worst].tolist()
        return None if score == _UNSEEN else HeatCell(self.checkpoints[worst].name, distance, noise)


def _scores(distance: NDArray[Any], bound: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        score = np.minimum(distance / bound, _LARGEST_FINITE)
    score[~np.isfinite(bound)] = 1  # what cannot be judged is not hidden by what is within its noise
    score[distance == 0] = 0
    score[np.isinf(distance)] = np.inf
    score[np.isnan(distance)] = _UNSEEN
    return np.asarray(score)


def _worse(old: Floats, new: Floats) -> Floats:
    longer, shorter = (old, new) if old.shape[1] >= new.shape[1] else (new, old)
    np.copyto(longer[:, : shorter.shape[1]], shorter, where=shorter[0] > longer[0, : shorter.shape[1]])
    return longer


class Strip:
    """How many steps each rank recorded, along the run."""

    def __init__(self, ranks: Iterable[int]) -> None:
        """`ranks` are those that should be there."""
        self.ranks = sorted(ranks)
        self.columns: Columns[Counter[int]] = Columns(Counter.__iadd__)

    def add(self, step: int, ranks: Iterable[int]) -> None:
        """`ranks` are those that recorded the step."""
        self.columns.add(step, Counter(iter(ranks)))
