"""What every check is given, and what it gives back."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

import numpy as np

from ...tap.noise import Noise
from ...tap.prints import Floats
from ...tap.record import Flags, Header, Step
from ..asides import Aside
from ..charts import HeatMap
from ..findings import Coverage
from ..runs import Run
from ..scratch import Scratch
from ..stream import Moment, RankStream, Record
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

    def wanted(self, step: Step) -> Flags:
        """For each of the step's requests, whether `--req` selects it."""
        return np.array([self.req in req for req in step.reqs], bool)


class Check(Generic[R]):
    """Sees each step once, a replica at a time, and adds its findings to the scratch database."""

    ASIDES: ClassVar[tuple[str, ...]] = ()  # it is given each line that is no step and has one of these keys

    def __init__(self, context: Context[R]) -> None:
        self.context = context
        self.report = context.scratch.add_finding
        self.rows = 0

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
    return None if header.level == "deep" else "record with VLLM_TAP=deep and --enforce-eager to see inside the layer"
