"""Finds where rows exceed the noise and stay out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tapreport.tap.format.types import Flags, Ints, Matrix

from . import limits
from .floor import STORAGE_ERROR, Floor, medians

_MOST_DIVERGENCES = 8


@dataclass(frozen=True)
class Divergence:
    checkpoint_index: int
    pairs: Ints  # the rows that are out there, the earliest position first
    certain: bool = True  # or else it is beyond rounding, and not proved to be a fault
    drift: tuple[float, float] | None = None  # if no jump shows it: how far apart the rows end, and the bound on that


@dataclass(frozen=True)
class DivergenceDetector:
    floor: Floor
    _is_wary: bool = False  # it then looks for what is unexplained

    def divergences(self) -> list[Divergence]:
        """The faults, then what is unexplained. Each is independent of the others."""
        faults = self.faults()
        rest = np.flatnonzero(~self.accounted_for(faults))
        doubts = self._wary._search(rest)
        doubts += self._drift(np.setdiff1d(rest, np.flatnonzero(self.accounted_for(doubts))))
        return faults + [replace(each, certain=False) for each in doubts]

    def faults(self) -> list[Divergence]:
        return self._search(np.arange(len(self.floor.error)))

    def accounted_for(self, divergences: list[Divergence]) -> Flags:
        return np.asarray(np.any([np.zeros(len(self.floor.error), bool), *map(self.follows, divergences)], 0))

    def bounds(self) -> Matrix:
        """The most that is called rounding in a row alone."""
        return self._wary._alone + np.float32(STORAGE_ERROR)

    def noise_at(self, pair: int, checkpoint_index: int) -> float:
        """The floor that a finding there quotes."""
        floor, cell = self.floor, (pair, checkpoint_index)
        return float(min(floor.noise[cell], floor.onset[cell])) + STORAGE_ERROR

    def wide_lead(self, pair: int, moved: float) -> Divergence:
        """For a row whose two best logits `moved` against each other by more than `Floor.gap`.

        It is a fault if the row also ends far apart, and has no route to flip and no massive activation to tip into.
        """
        floor, pairs = self.floor, np.array([pair])
        has_tipped = floor.tipping[pair] & (floor.error[pair] > limits.ELEVATED * floor.noise[pair])
        ends_apart = (floor.error[pair] > limits.ALONE * floor.drift).any()
        is_gross = moved > limits.GROSS * floor.gap[pair] and ends_apart
        return Divergence(
            self._beginning(pairs), pairs, bool(is_gross and not (floor.flippable[pair] | has_tipped).any())
        )

    def _beginning(self, pairs: Ints) -> int:
        """Of rows with no clear jump: their first difference if that stands out, or else their largest jump."""
        floor = self.floor
        if (at_onset := (floor.error[pairs] > limits.ELEVATED * floor.onset[pairs]).mean(0) > 0.5).any():
            return int(at_onset.argmax())
        times = np.asarray(floor.error[pairs] / np.minimum(floor.noise[pairs], floor.onset[pairs]), np.float32)
        return int(medians(times, ~np.isnan(times)).argmax())

    def at_its_choice(self, divergence: Divergence, distance: Matrix) -> Divergence:
        """Once rounding has begun, ids are no fault by themselves. Those that differ just before one are its cause."""
        checkpoint_index = divergence.checkpoint_index
        while checkpoint_index and self.floor.discrete[checkpoint_index - 1]:
            checkpoint_index -= 1
            if (distance[divergence.pairs, checkpoint_index] > 0).all():
                return replace(divergence, checkpoint_index=checkpoint_index)
        return divergence

    def out(self, checkpoint_index: int, pairs: Ints) -> Ints:
        """Those of `pairs` that are out at a checkpoint."""
        floor = self.floor
        pairs = pairs[~np.isnan(floor.error[pairs, checkpoint_index])]
        cells = pairs, checkpoint_index
        alone, stretched = floor.error[cells] / self._alone[cells], self._stretched[cells]
        out = alone > (1 if self._is_wary else limits.GROSS)
        for row in np.flatnonzero(((alone > 1) | stretched) & ~out):
            # Rounding does not stretch a row, so there any trace further on will do.
            out[row] = self._stays_out(pairs[row], checkpoint_index, 0 if stretched[row] else limits.STAYS_OUT)
        tests = [(above, size) for flags, size in self._runs if (above := flags[cells]).sum() >= size - size // 4]
        raised = self._raised[cells]
        for voters in self._voters(pairs) if tests or raised.any() else ():
            for above, size in tests:
                out[voters] |= _in_runs(above[voters], size)
            many = len(voters) >= limits.STEP_ROWS and raised[voters].mean() > 0.5
            if many and self._steps_up(checkpoint_index, pairs[voters]):
                out[voters] |= raised[voters]
        return np.asarray(pairs[out])

    def follows(self, divergence: Divergence) -> Flags:
        """The rows whose later checkpoints the divergence accounts for."""
        reqs, positions = self.floor.rows[:2]
        starts = np.full(reqs.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(starts, reqs[divergence.pairs], positions[divergence.pairs])
        cleared = (positions < starts[reqs]) & self._rule_out(divergence)
        reached = np.unique(reqs[divergence.pairs])
        after = np.zeros_like(starts)
        np.maximum.at(after, reqs[cleared], positions[cleared] + 1)
        starts[reached] = after[reached]
        compared = np.unique(reqs[~np.isnan(self.floor.error[:, divergence.checkpoint_index])])
        if len(reached) > max(1, len(compared) // 2):  # it is no one request's, so it reaches the rest too
            starts[:] = starts.min()
        return np.asarray(positions >= starts[reqs])

    @cached_property
    def _wary(self) -> "DivergenceDetector":
        return replace(self, _is_wary=True)

    @property
    def _strictness(self) -> float:
        """The share of a fault's multiples that it asks for."""
        return limits.UNEXPLAINED if self._is_wary else 1

    @cached_property
    def _hard_hit(self) -> Matrix:
        """What a few rows' multiples grow by. A route that may have flipped spoils a proof, and clears nothing."""
        hard, multiple = self.floor.erratic | self.floor.flippable, limits.ALONE_IF_ERRATIC
        if self._is_wary:
            hard, multiple = self.floor.erratic, limits.UNEXPLAINED_IF_ERRATIC
        return np.where(hard, np.float32(multiple / (limits.ALONE * self._strictness)), np.float32(1))

    @cached_property
    def _lone_floor(self) -> Matrix:
        """A first difference proves a fault only where the kernels were the same."""
        floor = self.floor
        at_onset = (floor.rows.lockstep[:, None] & ~floor.flippable) | self._is_wary
        return np.where(
            at_onset, np.minimum(floor.lone_noise * self._hard_hit, floor.onset), floor.lone_noise * self._hard_hit
        )

    @cached_property
    def _alone(self) -> Matrix:
        """The error that puts one row out."""
        return self._lone_floor * np.float32(limits.ALONE * self._strictness)

    @cached_property
    def _stretched(self) -> Flags:
        floor = self.floor
        far = np.abs(floor.growth) > limits.STRETCHED * self._strictness * floor.lone_noise * np.where(
            floor.erratic, self._hard_hit, 1
        )
        return np.asarray(floor.stretched & ~floor.tipping & far)

    @cached_property
    def _runs(self) -> list[tuple[Flags, int]]:
        """For each test on neighbouring rows: the cells that are above its multiple, and how many rows it takes."""
        floor = self.floor
        few = np.where(floor.flippable, floor.lone_noise * self._hard_hit, floor.noise)
        share = np.where(floor.via_residual & self._is_wary, limits.UNEXPLAINED_VIA_RESIDUAL, self._strictness)
        few, many = few * share.astype(np.float32), floor.noise * share.astype(np.float32)
        tables = (floor.error, limits.TOGETHER), (floor.growth, limits.BIASED), (-floor.growth, limits.BIASED)
        return [
            (values > (few if size < limits.FEWEST_AFTER_A_FLIP else many) * multiple, size)
            for values, multiples in tables
            for size, multiple in multiples.items()
            if len(values) >= size
        ]

    @cached_property
    def _raised(self) -> Flags:
        floor = self.floor
        return (floor.error > limits.STEP_OVER_FLOOR * self._strictness * floor.noise) & floor.via_residual

    def _suspects(self, pairs: Ints) -> Iterator[int]:
        """The checkpoints at which some of `pairs` can be out. A healthy run has few."""
        maybe = ((self.floor.error > self._alone) | self._stretched)[pairs].any(0)
        maybe |= self._raised[pairs].sum(0) > limits.STEP_ROWS // 2
        for flags, size in self._runs:
            maybe |= flags[pairs].sum(0) >= size - size // 4
        yield from np.flatnonzero(maybe).tolist()

    def _search(self, pairs: Ints) -> list[Divergence]:
        """The earliest position first."""
        found: list[Divergence] = []
        for checkpoint_index in self._suspects(pairs):
            if len(found) < _MOST_DIVERGENCES and len(out := self.out(checkpoint_index, pairs)):
                divergence = self._divergence(checkpoint_index, out)
                found.append(self._onset(divergence))
                pairs = pairs[~self.follows(divergence)[pairs]]
        return sorted(found, key=lambda each: (self.floor.rows.positions[each.pairs[0]], each.checkpoint_index))

    def _drift(self, pairs: Ints) -> list[Divergence]:
        """Rows that end far apart without a jump, as under weights that are a little off in every layer."""
        for checkpoint_index in np.flatnonzero(np.isfinite(self.floor.drift)).tolist():
            pairs = pairs[~np.isnan(self.floor.error[pairs, checkpoint_index])]
            times = self.floor.error[pairs, checkpoint_index] / self.floor.drift[checkpoint_index]
            for size, multiple in limits.DRIFT.items():
                out = np.zeros(len(pairs), bool)
                for voters in self._voters(pairs) if (times > multiple).any() else ():
                    out[voters] |= _in_runs(times[voters] > multiple, size)
                if out.any():
                    ends = np.array([np.median(times[out]), multiple]) * self.floor.drift[checkpoint_index]
                    return [replace(self._divergence(self._beginning(pairs[out]), pairs[out]), drift=tuple(ends))]
        return []

    def _voters(self, pairs: Ints) -> list[Ints]:
        """Indices into `pairs`. A fault can be in one phase only, whose rows need not be neighbours."""
        rows = self.floor.rows
        phases = np.arange(len(pairs)), np.flatnonzero(rows.decode[pairs]), np.flatnonzero(~rows.decode[pairs])
        return [phase[_unrepeated(rows.tokens[pairs[phase]])] for phase in phases]

    def _steps_up(self, checkpoint_index: int, pairs: Ints) -> bool:
        """The median row's rounding creeps up from layer to layer, and never leaps and stays."""
        error = self.floor.error[pairs]
        indices = np.flatnonzero((~np.isnan(error)).mean(0) > 0.5)
        middle = medians(error[:, indices], ~np.isnan(error[:, indices]))
        before, onwards = middle[indices < checkpoint_index].max(initial=0), middle[indices >= checkpoint_index]
        return bool(onwards[0] > limits.STEP_UP * before and np.median(onwards) > limits.STEP_STAYS * before)

    def _onset(self, divergence: Divergence) -> Divergence:
        """A fault that is barely out may have entered a little before, or in its requests' earlier rows."""
        reqs, positions = self.floor.rows[:2]
        first = divergence.pairs[0]
        leading = np.flatnonzero((reqs == reqs[first]) & (positions < positions[first]))
        pairs = np.union1d(divergence.pairs, leading)
        wary = self if self._is_wary else self._wary
        for checkpoint_index in wary._suspects(pairs):
            if checkpoint_index >= divergence.checkpoint_index:
                break
            out = wary.out(checkpoint_index, pairs)
            if 2 * len(out) > len(divergence.pairs) or np.isin(out, [first, *leading]).any():
                return self._divergence(checkpoint_index, out)
        return divergence

    def _divergence(self, checkpoint_index: int, pairs: Ints) -> Divergence:
        return Divergence(checkpoint_index, pairs[np.argsort(self.floor.rows.positions[pairs], kind="stable")])

    def _stays_out(self, pair: int, checkpoint_index: int, multiple: float) -> bool:
        later = self.floor.error[pair, checkpoint_index + 1 :]
        later = later[~np.isnan(later)]
        noise = min(self.floor.noise[pair, checkpoint_index], self._lone_floor[pair, checkpoint_index])
        return not len(later) or bool(np.median(later) > multiple * self._strictness * noise)

    def _rule_out(self, divergence: Divergence) -> Flags:
        """The rows that would show the divergence if they had it.

        Most rows lack a recurrent state, the first token's massive activations drown a fault, and one that is faint
        where it shows can hide in any row that rounding has reached.
        """
        error = self.floor.error[:, divergence.checkpoint_index]
        noise = self.floor.noise[:, divergence.checkpoint_index]
        faint = np.bool_(len(divergence.pairs) > 1 and np.median((error / noise)[divergence.pairs]) < limits.FAINT)
        return np.asarray((error == 0) | (~np.isnan(error) & (self.floor.rows.positions > 0) & ~faint))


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
    repeats = (np.diff(tokens[order]) == 0) & (np.diff(order) < max(limits.TOGETHER))
    return ~np.isin(np.arange(len(tokens)), order[1:][repeats])
