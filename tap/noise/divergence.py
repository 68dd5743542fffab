"""Finds where rows exceed the noise and stay out."""

from dataclasses import dataclass

import numpy as np

from tapreport.tap.format.types import Flags, Ints

from .floor import Floor

# How many times its floor a distance must be in a row alone, or in three quarters of so many neighbouring rows. One
# healthy row can be far above its floor, and a run of them cannot.
ALONE, ALONE_IF_ERRATIC = 15, 40
TOGETHER = {2: 12, 4: 8, 8: 5, 32: 3.5}
# The same for a norm that is off in one direction, which rounding's seldom is.
BIASED = {4: 4, 8: 2.5, 32: 1.5}
STRETCHED_ALONE = 6  # for a row of which only the length is off
# A step in the median of many rows: its multiple of the floor, and of the largest median before it, there and later.
_STEP_ROWS, _STEP_OVER_FLOOR, _STEP_UP, _STEP_STAYS = 16, 2, 4, 2
_FEWEST_AFTER_A_ROUTER = 8  # a few neighbours can all have a route flipped
_STAYS_OUT = 3  # times that floor, at a lone row's later checkpoints
_GROSS = 2  # times the multiple for a lone row: it need not stay out
_ONSET = 0.6  # of those multiples, where rows that are out further on already stood
_FAINT = 7  # times the floor
_MOST_DIVERGENCES = 8


@dataclass(frozen=True)
class Divergence:
    checkpoint_index: int  # the checkpoint
    pairs: Ints  # the rows that are out there, the earliest position first


@dataclass(frozen=True)
class DivergenceDetector:
    """Rows are in order of request and position."""

    floor: Floor
    reqs: Ints
    positions: Ints
    tokens: Ints
    decode: Flags
    after_a_router: Flags  # for each checkpoint

    def divergences(self) -> list[Divergence]:
        """Each independent of the others, the earliest position first."""
        found: list[Divergence] = []
        pairs, start = np.arange(len(self.reqs)), 0
        while len(found) < _MOST_DIVERGENCES and len(pairs) and (divergence := self._first(pairs, start)):
            found.append(self._onset(divergence))
            pairs, start = pairs[~self.follows(divergence)[pairs]], divergence.checkpoint_index + 1
        return sorted(found, key=lambda each: (self.positions[each.pairs[0]], each.checkpoint_index))

    def out(self, checkpoint_index: int, pairs: Ints, strictness: float = 1.0) -> Ints:
        """Those of `pairs` that are out at a checkpoint."""
        pairs = pairs[~np.isnan(self.floor.error[pairs, checkpoint_index])]
        noise = self.floor.noise[pairs, checkpoint_index] * strictness
        times = self.floor.error[pairs, checkpoint_index] / noise
        growth = self.floor.growth[pairs, checkpoint_index] / noise
        erratic = self.floor.erratic[pairs, checkpoint_index]
        alone = times / np.where(erratic, ALONE_IF_ERRATIC, ALONE)
        stretched = self.floor.stretched[pairs, checkpoint_index] & ~erratic & (np.abs(growth) > STRETCHED_ALONE)
        out = alone > _GROSS
        for row in np.flatnonzero(((alone > 1) | stretched) & ~out):
            # Rounding does not stretch a row, so there any trace further on will do.
            out[row] = self._stays_out(pairs[row], checkpoint_index, 0 if stretched[row] else _STAYS_OUT)
        fewest = _FEWEST_AFTER_A_ROUTER if self.after_a_router[checkpoint_index] else 0
        tests = [
            (above, size)
            for values, multiples in ((times, TOGETHER), (growth, BIASED), (-growth, BIASED))
            for size, multiple in multiples.items()
            if size >= fewest and (above := values > multiple).sum() >= size - size // 4
        ]
        raised = (times > _STEP_OVER_FLOOR) & self.floor.via_residual[checkpoint_index]
        for voters in self._voters(pairs) if tests or raised.any() else ():
            for above, size in tests:
                out[voters] |= _in_runs(above[voters], size)
            if (
                len(voters) >= _STEP_ROWS
                and raised[voters].mean() > 0.5
                and self._steps_up(checkpoint_index, pairs[voters])
            ):
                out[voters] |= raised[voters]
        return np.asarray(pairs[out])

    def _voters(self, pairs: Ints) -> list[Ints]:
        """Indices into `pairs`. A fault can be in one phase only, whose rows need not be neighbours."""
        decode = self.decode[pairs]
        phases = np.arange(len(pairs)), np.flatnonzero(decode), np.flatnonzero(~decode)
        return [phase[_unrepeated(self.tokens[pairs[phase]])] for phase in phases]

    def _steps_up(self, checkpoint_index: int, pairs: Ints) -> bool:
        """The median row's rounding creeps up from layer to layer, and never leaps and stays."""
        error = self.floor.error[pairs]
        indices = np.flatnonzero((~np.isnan(error)).mean(0) > 0.5)
        medians = np.nanmedian(error[:, indices], 0)
        before, onwards = medians[indices < checkpoint_index].max(initial=0), medians[indices >= checkpoint_index]
        return bool(onwards[0] > _STEP_UP * before and np.median(onwards) > _STEP_STAYS * before)

    def _first(self, pairs: Ints, start: int) -> Divergence | None:
        for checkpoint_index in range(start, self.floor.error.shape[1]):
            if len(out := self.out(checkpoint_index, pairs)):
                return self._divergence(checkpoint_index, out)
        return None

    def _onset(self, divergence: Divergence) -> Divergence:
        """A fault that is barely out may have entered a little before."""
        for checkpoint_index in range(divergence.checkpoint_index):
            if 2 * len(out := self.out(checkpoint_index, np.sort(divergence.pairs), _ONSET)) > len(divergence.pairs):
                return self._divergence(checkpoint_index, out)
        return divergence

    def _divergence(self, checkpoint_index: int, pairs: Ints) -> Divergence:
        return Divergence(checkpoint_index, pairs[np.argsort(self.positions[pairs], kind="stable")])

    def _stays_out(self, pair: int, checkpoint_index: int, multiple: float) -> bool:
        later = self.floor.error[pair, checkpoint_index + 1 :]
        later = later[~np.isnan(later)]
        return not len(later) or bool(np.median(later) > multiple * self.floor.noise[pair, checkpoint_index])

    def follows(self, divergence: Divergence) -> Flags:
        """The rows whose later checkpoints the divergence accounts for."""
        starts = np.full(self.reqs.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(starts, self.reqs[divergence.pairs], self.positions[divergence.pairs])
        cleared = (self.positions < starts[self.reqs]) & self._rule_out(divergence)
        reached = np.unique(self.reqs[divergence.pairs])
        after = np.zeros_like(starts)
        np.maximum.at(after, self.reqs[cleared], self.positions[cleared] + 1)
        starts[reached] = after[reached]
        if len(reached) > 1:  # it is no one request's, so it reaches the rest too
            starts[:] = starts.min()
        return np.asarray(self.positions >= starts[self.reqs])

    def _rule_out(self, divergence: Divergence) -> Flags:
        """The rows that would show the divergence if they had it.

        Most rows lack a recurrent state, the first token's massive activations drown a fault, and one that is faint
        where it shows can hide in any row that rounding has reached.
        """
        error = self.floor.error[:, divergence.checkpoint_index]
        noise = self.floor.noise[:, divergence.checkpoint_index]
        faint = np.bool_(len(divergence.pairs) > 1 and np.median((error / noise)[divergence.pairs]) < _FAINT)
        return np.asarray((error == 0) | (~np.isnan(error) & (self.positions > 0) & ~faint))


def _in_runs(above: Flags, size: int) -> Flags:
    """Those that are among `size` neighbours of which three quarters are above."""
    if len(above) < size:
        return np.zeros(len(above), bool)
    window = np.ones(size, np.int32)
    dense = np.convolve(above, window, "valid") >= size - size // 4
    return np.asarray(above & (np.convolve(dense, window) > 0))


def _unrepeated(tokens: Ints) -> Flags:
    """A token that repeats gives nearly the same row, with nearly the same rounding, and so is no more evidence."""
    order = np.argsort(tokens, kind="stable")
    repeats = (np.diff(tokens[order]) == 0) & (np.diff(order) < max(TOGETHER))
    return ~np.isin(np.arange(len(tokens)), order[1:][repeats])
