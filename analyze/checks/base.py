"""What every check is given, and what it gives back."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import ClassVar, Generic, TypeVar

import numpy as np

from ...tap.noise import Noise
from ...tap.prints import Floats
from ...tap.record import Flags, Header, Step
from ..asides import Aside
from ..charts import HeatMap
from ..findings import Coverage, Finding
from ..runs import Run
from ..scratch import Scratch
from ..stream import Moment, RankStream, Record
from .advice import advised
from .order import Order

R = TypeVar("R", bound=Record)

# At one checkpoint of one step, the finding that says most comes first.
NONFINITE_FIRST = -0.2
RANKS_NEXT = -0.1


@dataclass(frozen=True)
class Context(Generic[R]):
    run: Run
    streams: dict[int, RankStream[R]]
    scratch: Scratch
    req: str = ""
    all_pairs: bool = False
    heat: HeatMap | None = None  # with `--html`: a check that measures rows draws on it, in `order`

    @cached_property
    def order(self) -> Order:
        return Order(self.run.headers)

    def draw(self, pos: int, apart: Floats, noise: Noise, lockstep: bool) -> None:
        """Puts one comparison on the heat map, against the bounds that judge it."""
        if self.heat:
            bounds = np.full(len(apart), noise.gross)
            bounds[(apart > 0).argmax()] = noise.first_bound(lockstep)
            self.heat.add(pos, apart, bounds)

    def draw_identical(self, pos: int, steps: dict[int, Step], row: int) -> None:
        """Puts a row on the heat map that has the same bits as what it was compared with."""
        if self.heat:
            taken = [self.order.spread(rank, step.prints.hashes[row] != 0, False) for rank, step in steps.items()]
            self.heat.add_identical(pos, reduce(np.logical_or, taken))

    def wanted(self, step: Step) -> Flags:
        """For each of the step's requests, whether `--req` selects it."""
        return np.array([self.req in req for req in step.reqs], bool) if self.req else _all(len(step.reqs))

    def wanted_tokens(self, step: Step) -> int:
        return int(step.counts[self.wanted(step)].sum()) if self.req else len(step.tokens)

    def wanted_rows(self, step: Step) -> int:
        """How many of the rows that have fingerprints `--req` selects."""
        return int(self.wanted(step)[step.row_owners].sum()) if self.req else len(step.rows)


@lru_cache(1024)
def _all(count: int) -> Flags:
    flags = np.ones(count, bool)
    flags.flags.writeable = False
    return flags


def batches(moment: Moment[Step]) -> list[tuple[Step, list[int]]]:
    """The ranks in groups that differ only in their fingerprints, so that the rest is checked once for each group."""
    groups: list[tuple[Step, list[int]]] = []
    for rank, step in moment.records.items():
        if groups and groups[-1][0].shares_batch(step):
            groups[-1][1].append(rank)
        else:
            groups.append((step, [rank]))
    return groups


class Check(Generic[R]):
    """Sees each step once, a replica at a time, and adds its findings to the scratch database."""

    ASIDES: ClassVar[tuple[str, ...]] = ()  # it is given each line that is no step and has one of these keys

    def __init__(self, context: Context[R]) -> None:
        self.context = context
        self.rows = 0

    def report(self, finding: Finding, place: float) -> None:
        """`place` is where in its step the finding stands."""
        self.context.scratch.add_finding(advised(finding), place)

    def prime(self, moment: Moment[R]) -> None:
        """Sees the step just before `--steps`, which is not to be judged."""

    def see(self, moment: Moment[R]) -> None:
        raise NotImplementedError

    def see_aside(self, aside: Aside) -> None:
        """Called in the order of the rank's file: after `see` of the step before the line, and before the next."""

    def finish(self) -> None:
        """Called once, when every replica has been read."""

    def coverage(self) -> list[Coverage]:
        raise NotImplementedError


class Reported:
    """What has been said of each live request, so that a fault that persists is reported once."""

    def __init__(self) -> None:
        self._said: dict[str, set[object]] = {}

    def update(self, moment: Moment[Step]) -> None:
        for req in moment.lead.finished:
            self._said.pop(req, None)

    def has(self, req: str, what: object = None) -> bool:
        return what in self._said.get(req, ())

    def is_new(self, req: str, what: object = None) -> bool:
        """Also marks it as said."""
        new = not self.has(req, what)
        self._said.setdefault(req, set()).add(what)
        return new


def deeper(header: Header) -> str | None:
    """The advice for a fault that lies somewhere between two checkpoints."""
    return None if header.level == "deep" else "record with VLLM_TAP=deep to see inside the layer"
