"""How alike two twins' earlier rows were, for models in which that decides what rounding can explain."""

from dataclasses import dataclass, replace

import numpy as np

from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.tap.format import roles
from tapreport.tap.format.records import Header, Step
from tapreport.tap.format.types import Floats
from tapreport.tap.noise.bounds import FLOAT32_TIGHT, Noise, coarsest

from .pair import TwinPair

_FEWEST_ROWS = 8  # to stand for a history whose start was not compared


@dataclass
class _History:
    since: int  # the first position that was compared
    same_until: float = np.inf  # the first at which more than a state's rounding differs
    close_until: float = np.inf  # the first with another route, or beyond the tight bound


class TwinHistory:
    def __init__(self, header: Header, order: CheckpointOrder) -> None:
        # A recurrent state is kept in float32. It can round differently while no 16-bit value around it does.
        is_short = coarsest((header.dtype, None, "cpu")) != "float32"
        self._states = np.array([is_short and each.role == roles.STATE for each in order.checkpoints], bool)
        self.has_states = bool(self._states.any())
        self._matters = header.moe or self.has_states
        self._tight = Noise.of(replace(header, moe=False, quantized=False)).tight
        self._discrete = np.array([each.discrete for each in order.checkpoints], bool)
        self._by_req: dict[str, dict[str, _History]] = {}

    def forget_finished(self, step: Step) -> None:
        for req in step.finished:
            self._by_req.pop(req, None)

    def add_identical(self, req: str, other: str, pos: int) -> None:
        if self._matters:
            self._history(req, other, pos)

    def add(self, pair: TwinPair) -> None:
        if not self._matters:
            return
        pos, distance = pair.second.pos, self.without_state_rounding(pair.distance)
        history = self._history(pair.second.req, pair.first.req, pos)
        if (distance > 0).any():
            history.same_until = min(history.same_until, pos)
        if (distance > np.where(self._discrete, 0, self._tight)).any():
            history.close_until = min(history.close_until, pos)

    def without_state_rounding(self, distance: Floats) -> Floats:
        return np.where(self._states & (distance < FLOAT32_TIGHT), 0, distance)

    def in_lockstep(self, pair: TwinPair) -> bool:
        """Whether two decode rows of one batch are in lockstep but for the rounding of their states."""
        first, second = pair.first, pair.second
        if not (self.has_states and first.batch is second.batch and first.phase == second.phase == "decode"):
            return False
        history = self._history(second.req, first.req, second.pos)
        return history.since < second.pos <= history.same_until

    def were_close(self, pair: TwinPair) -> bool:
        """Whether attention has nothing to bring in from earlier rows but rounding."""
        pos = pair.second.pos
        history = self._history(pair.second.req, pair.first.req, pos)
        return pos - history.since >= min(pos, _FEWEST_ROWS) and pos <= history.close_until

    def _history(self, req: str, other: str, pos: int) -> _History:
        return self._by_req.get(other, {}).get(req) or self._by_req.setdefault(req, {}).setdefault(other, _History(pos))
