"""Everything that is measured of two recordings, before any of it is put into words."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapreport.tap.format.types import Flags, Matrix
from tapreport.tap.noise.distance import Distances
from tapreport.tap.noise.divergence import Divergence, DivergenceDetector
from tapreport.tap.noise.floor import ComparedRows, Floor
from tapreport.tap.noise.precision import Precision

from .align import Alignment
from .layouts import feeds, other_layouts
from .measure import estimate_distances
from .vectors import Vectors, sharpen


@dataclass(frozen=True)
class RunComparison:
    pairs: Alignment
    precision: Precision
    distances: Distances
    detector: DivergenceDetector
    other_layouts: list[str]
    vectors: tuple[Vectors, Vectors]  # the good run's and the bad run's

    @classmethod
    def of(cls, pairs: Alignment, gap: Matrix | None = None) -> "RunComparison":
        """`gap` is a reference's, for the floor."""
        headers, rows, checkpoints = (pairs.good.header, pairs.bad.header), pairs.rows, pairs.checkpoints
        precision, distances = Precision.of(*headers), estimate_distances(pairs)
        vectors = Vectors(pairs.good), Vectors(pairs.bad)
        sharpen(distances, pairs, *vectors)
        compared = ComparedRows(rows["req"], rows["pos"], rows["token"], rows["decode"], np.zeros(len(rows), bool))

        def judged(kept: Distances, layouts: list[str]) -> RunComparison:
            detector = DivergenceDetector(Floor.of(kept, checkpoints, compared, precision, gap))
            return cls(pairs, precision, kept, detector, layouts, vectors)

        whole = judged(distances, [])
        layouts = {} if precision.same_code else other_layouts(whole.detector.floor, checkpoints)
        if not (excused := sorted(at for indices in layouts.values() for at in indices)):
            return whole
        rest = judged(distances.without(excused), list(layouts))
        propagates = any(feeds(checkpoints, excused[0], divergence.checkpoint_index) for divergence in rest.divergences)
        return whole if propagates else rest

    @cached_property
    def divergences(self) -> list[Divergence]:
        return self.detector.divergences()

    @cached_property
    def compared(self) -> Flags:
        return ~np.isnan(self.distances.distance)

    @cached_property
    def downstream(self) -> Flags:
        """The pairs that a divergence accounts for."""
        return self.detector.accounted_for(self.divergences)

    def bounds(self, multiple: float) -> Matrix:
        """That multiple of the floor, which is kept from rising with a fault. Ids have no bound."""
        noise = self.detector.floor.noise.copy()
        for divergence in self.divergences:
            rows, checkpoint_index = self.detector.follows(divergence), divergence.checkpoint_index
            noise[rows, checkpoint_index:] = np.minimum(
                noise[rows, checkpoint_index:], noise[rows, checkpoint_index, None]
            )
        noise[:, [checkpoint.discrete for checkpoint in self.pairs.checkpoints]] = np.inf
        return noise * np.float32(multiple)
