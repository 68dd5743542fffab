"""How alike two twins' earlier rows were, for models in which that decides what rounding can explain."""

from dataclasses import dataclass, replace

import numpy as np

from ....tap.noise import FLOAT32_TIGHT, Noise, coarsest
from ....tap.prints import Floats
from ....tap.record import Header, Step
from ..order import Order
from .comparison import Comparison

_FEWEST_ROWS = 8  # to stand for a past whose start was not compared


@dataclass
class _Past:
    since: int  # the first position that was compared
    same_until: float = np.inf  # the first at which more than a state's rounding differs
    close_until: float = np.inf  # the first with another route, or beyond the tight bound


class Pasts:
    def __init__(self, header: Header, order: Order) -> None:
        # A recurrent state is kept in float32. It can round differently while no 16-bit value around it does.
        is_short = coarsest((header.dtype, None, "cpu")) != "float32"
        self._states = np.array([is_short and each.name.endswith(".state") for each in order.checkpoints], bool)
        self.has_states = bool(self._states.any())
        self._matters = header.moe or self.has_states
        self._tight = Noise.of(replace(header, moe=False, quantized=False)).tight
        self._discrete = np.array([each.discrete for each in order.checkpoints], bool)
        self._by_req: dict[str, dict[str, _Past]] = {}

    def forget_finished(self, step: Step) -> None:
        for req in step.finished:
            self._by_req.pop(req, None)

    def add_identical(self, req: str, other: str, pos: int) -> None:
        if self._matters:
            self._past(req, other, pos)

    def add(self, pair: Comparison) -> None:
        if not self._matters:
            return
        pos, apart = pair.second.pos, self.without_state_rounding(pair.apart)
        past = self._past(pair.second.req, pair.first.req, pos)
        if (apart > 0).any():
            past.same_until = min(past.same_until, pos)
        if (apart > np.where(self._discrete, 0, self._tight)).any():
            past.close_until = min(past.close_until, pos)

    def without_state_rounding(self, apart: Floats) -> Floats:
        return np.where(self._states & (apart < FLOAT32_TIGHT), 0, apart)

    def in_lockstep(self, pair: Comparison) -> bool:
        """Whether two decode rows of one batch are in lockstep but for the rounding of their states."""
        first, second = pair.first, pair.second
        if not (self.has_states and first.batch is second.batch and first.phase == second.phase == "decode"):
            return False
        past = self._past(second.req, first.req, second.pos)
        return past.since < second.pos <= past.same_until

    def were_close(self, pair: Comparison) -> bool:
        """Whether attention has nothing to bring in from earlier rows but rounding."""
        pos = pair.second.pos
        past = self._past(pair.second.req, pair.first.req, pos)
        return pos - past.since >= min(pos, _FEWEST_ROWS) and pos <= past.close_until

    def _past(self, req: str, other: str, pos: int) -> _Past:
        return self._by_req.get(other, {}).get(req) or self._by_req.setdefault(req, {}).setdefault(other, _Past(pos))
