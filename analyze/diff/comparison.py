"""Everything that is measured of two recordings, before any of it is put into words."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...tap.record import Flags
from .align import Alignment
from .departures import Departure, Evidence
from .floor import Floor, Precision
from .layouts import feeds, other_layouts
from .measure import Distances, Matrix
from .vectors import Vectors, sharpen


@dataclass(frozen=True)
class Comparison:
    pairs: Alignment
    precision: Precision
    distances: Distances
    evidence: Evidence
    other_layouts: list[str]
    vectors: tuple[Vectors, Vectors]  # the good run's and the bad run's

    @classmethod
    def of(cls, pairs: Alignment, gap: Matrix | None = None) -> "Comparison":
        """`gap` is a reference's, for the floor."""
        headers, rows, checkpoints = (pairs.good.header, pairs.bad.header), pairs.rows, pairs.checkpoints
        precision, distances = Precision.of(*headers), Distances.of(pairs)
        vectors = Vectors(pairs.good), Vectors(pairs.bad)
        sharpen(distances, pairs, *vectors)
        routed = precision.after_a_router(checkpoints)

        def judged(kept: Distances, layouts: list[str]) -> Comparison:
            floor = Floor.of(kept, checkpoints, rows["pos"], precision, gap)
            evidence = Evidence(floor, rows["req"], rows["pos"], rows["token"], rows["decode"], routed)
            return cls(pairs, precision, kept, evidence, layouts, vectors)

        whole = judged(distances, [])
        layouts = {} if precision.same_code else other_layouts(whole.evidence.floor, checkpoints)
        if not (excused := sorted(place for places in layouts.values() for place in places)):
            return whole
        rest = judged(distances.without(excused), list(layouts))
        spoils = any(feeds(checkpoints, excused[0], departure.place) for departure in rest.departures)
        return whole if spoils else rest

    @cached_property
    def departures(self) -> list[Departure]:
        return self.evidence.departures()

    @cached_property
    def compared(self) -> Flags:
        return ~np.isnan(self.distances.apart)

    @cached_property
    def spoilt(self) -> Flags:
        """The pairs that a departure accounts for."""
        none = np.zeros(len(self.pairs.rows), bool)
        return np.asarray(np.any([none, *map(self.evidence.follows, self.departures)], 0))

    def bounds(self, multiple: float) -> Matrix:
        """That multiple of the floor, which is kept from rising with a fault. Ids have no bound."""
        noise = self.evidence.floor.noise.copy()
        for departure in self.departures:
            rows, place = self.evidence.follows(departure), departure.place
            noise[rows, place:] = np.minimum(noise[rows, place:], noise[rows, place, None])
        noise[:, [checkpoint.discrete for checkpoint in self.pairs.checkpoints]] = np.inf
        return noise * np.float32(multiple)
