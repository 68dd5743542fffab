"""The noise floor: how far rounding alone typically puts two computations apart, for each row and checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tapreport.tap.format import roles
from tapreport.tap.format.fingerprints import UNITS_PER_NORM
from tapreport.tap.format.records import Checkpoint, has_role
from tapreport.tap.format.types import Flags, Floats, Ints, Matrix

from . import limits
from .distance import Distances
from .precision import Precision
from .scales import tipped

STORAGE_ERROR = 1 / UNITS_PER_NORM


class ComparedRows(NamedTuple):
    """An entry for each pair of rows, in order of request and position."""

    reqs: Ints
    positions: Ints
    tokens: Ints
    decode: Flags
    lockstep: Flags  # whether the two ran through the same kernels from bit-identical histories


@dataclass(frozen=True)
class Floor:
    rows: ComparedRows
    discrete: Flags  # for each checkpoint
    error: Matrix  # the distance, less what storing the sketches can add. NaN where rounding may flip or tip.
    growth: Matrix  # no larger than the error
    noise: Matrix
    lone_noise: Matrix  # for a row alone, or fewer rows than flipped routes can hit side by side
    # The smaller floor of a first difference, where the row has been bit-identical. Elsewhere it is infinite.
    onset: Matrix
    # Where rounding can hit one row hard: a few neurons make a massive activation, or the row has already magnified it
    # far more than the others.
    erratic: Flags
    tipping: Flags  # where both hold
    flippable: Flags  # where it may have changed a route
    # Where only the row's length is off. That says nothing of attention's output, which a sink's weight scales.
    stretched: Flags
    # For each checkpoint: whether it sees the layer before it only through the residual stream, which dilutes a fault.
    # The first two layers are left out, as rounding itself sets in there.
    via_residual: Flags
    drift: Floats  # for each checkpoint: a floor that does not rise with the rows' own distances, or infinity
    gap: Floats  # for each row: how far rounding can move the gap between two of its logits

    @classmethod
    def of(
        cls,
        distances: Distances,
        checkpoints: Sequence[Checkpoint],
        rows: ComparedRows,
        precision: Precision,
        measured: Matrix | None = None,
    ) -> Self:
        """Rounding grows by degrees and a fault jumps, so the floor follows the distances at earlier checkpoints.

        `measured` is the rounding that is known from elsewhere. As [checkpoints], it is that of the run's other twins.
        As [pairs, checkpoints], it is a reference's own between float32 and the serving dtype, and stands alone.
        """
        distance, discrete = distances.distance, np.array([each.discrete for each in checkpoints], bool)
        error = (distance - ~distances.exact * np.float32(STORAGE_ERROR)).clip(min=0)
        crossed, settled = _layers_crossed(checkpoints), _settled(distance, checkpoints)
        first = _is_first_difference(distance, checkpoints, rows, precision)
        error[discrete & ~(settled & precision.same_code) & ~(first & rows.lockstep[:, None])] = np.nan
        error[is_tipped := tipped(distances, checkpoints)] = np.nan
        known, by_position = ~np.isnan(error), (rows.positions[:, None] * limits.PER_POSITION).astype(np.float32)
        tight = np.float32(precision.rounding) + by_position
        least = tight + np.float32(precision.rounding) * crossed

        # What follows a tipped row reads its values with their scales, and so sees no more than fp8's rounding.
        earlier = _largest_before(np.where(is_tipped, distance.clip(max=limits.QUANTIZED_ROUNDING), error))
        share = np.float32(limits.FROM_CONTEXT) * ~settled
        from_context, sharp = _in_context(earlier, rows.reqs) * share, np.zeros_like(error)
        if measured is None or measured.ndim == 1:  # a reference's own rounding has it
            sharp = _sharp_attention(error, distances, checkpoints, rows, precision)
        routed, is_heads = precision.after_a_router(checkpoints), has_role(checkpoints, roles.HEADS)
        noise = _within_bounds(np.fmax.reduce([earlier, from_context, sharp]), least, routed, is_heads, precision)
        noise = np.fmax(noise, _from_the_sink(earlier, rows) * share)
        typical = np.zeros(len(checkpoints), np.float32)
        if measured is not None and measured.ndim == 1:
            noise = np.fmax(noise, typical := np.nan_to_num(measured))
        elif measured is not None:
            usable = np.isfinite(measured) & known
            own = np.maximum(np.maximum(np.where(usable, measured, 0), typical := medians(measured, usable)), tight)
            own = np.fmax(own, np.minimum(earlier, least))
            # The engine's routes flip on other rows than the reference's do.
            noise = np.where(~usable.any(0) | routed, np.maximum(own, noise), own)
        noise[:, is_heads] *= limits.AT_HEADS
        in_fp8 = np.array([each.rescaled for each in checkpoints], bool) * np.float32(limits.QUANTIZED_ROUNDING)
        noise = np.fmax(noise, in_fp8)
        unsteady = (earlier > limits.UNSTEADY * medians(earlier, known)) & (earlier > least)
        # Such a row may be on the verge of a massive activation. If only one run tips over, the rest of it is lost.
        noise = np.fmax(noise, _largest_before(np.where(unsteady & distances.spiky & np.isfinite(error), error, 0)))

        onset = np.where(rows.lockstep[:, None] & (crossed < 2), np.fmax(tight, in_fp8), noise) * np.float32(
            limits.ONSET
        )
        onset = np.where(first & ~is_tipped, np.fmax(onset, from_context), np.float32(np.inf))
        flips = _flip_sizes(distance, checkpoints, precision) * (routed & ~settled)
        depth = max((each.layer or 0 for each in checkpoints), default=0) / limits.CALIBRATED_LAYERS
        magnified = medians(np.minimum(np.minimum(sharp, noise), error), known).max(initial=0)
        ending = precision.at_the_end * max(depth, 1) ** 0.5 + by_position.max(initial=0)
        ending = np.fmax(ending, np.fmax(typical, magnified) / 2)
        flips[is_tipped] = np.inf
        via_residual = (crossed == 1) & np.array([(each.layer or 0) > 1 for each in checkpoints], bool)
        return cls(
            rows,
            discrete,
            error,
            distances.growth.clip(-error, error),
            noise,
            np.fmax(np.where(has_role(checkpoints, roles.LOGITS), noise * limits.AT_LOGITS, noise), flips),
            onset,
            distances.spiky | unsteady,
            distances.spiky & unsteady,
            (flips > 0) & ~is_tipped,
            distances.stretched & ~is_heads,
            via_residual,
            np.where(has_role(checkpoints, roles.FINAL), ending, np.inf),
            _gap_bound(distances.peak, checkpoints, ending),
        )


def medians(values: Matrix, known: Flags) -> Matrix:
    """Of each checkpoint's rows, or 0."""
    known = known & ~np.isnan(values)
    ordered, counts = np.sort(np.where(known, values, np.inf), 0), known.sum(0)
    if not len(values):
        return np.zeros(values.shape[1], np.float32)
    low, high = (np.take_along_axis(ordered, at.clip(min=0)[None], 0)[0] for at in ((counts - 1) // 2, counts // 2))
    return np.asarray(np.where(counts > 0, low / 2 + high / 2, 0), np.float32)


def _largest_before(error: Matrix) -> Matrix:
    largest = np.zeros_like(error)
    largest[:, 1:] = np.fmax.accumulate(error[:, :-1], 1)
    return largest


def _in_context(values: Matrix, reqs: Ints) -> Matrix:
    """The largest of each row and its request's rows before it, to which it attends."""
    parts = np.split(values, np.flatnonzero(np.diff(reqs)) + 1)
    return np.concatenate([np.fmax.accumulate(part) for part in parts])


def _within_bounds(inherited: Matrix, least: Matrix, routed: Flags, is_heads: Flags, precision: Precision) -> Matrix:
    """A flipped route is as large in any dtype, and attention may read one from a row that was not recorded."""
    most = np.fmax(least * limits.MOST_GROWTH, routed * np.float32(limits.SEEN_FLIP * precision.flip_scale))
    least = np.fmax(least, (routed & is_heads) * np.float32(limits.UNSEEN_FLIP / 2))
    return np.asarray(np.fmax(least, np.minimum(inherited, most)))


def _from_the_sink(earlier: Matrix, rows: ComparedRows) -> Matrix:
    """Every row attends mostly to the first, whose massive activation rounding can hit hard."""
    return _in_context(np.where((rows.positions[:, None] == 0) & np.isfinite(earlier), earlier, 0), rows.reqs)


def _is_first_difference(
    distance: Matrix, checkpoints: Sequence[Checkpoint], rows: ComparedRows, precision: Precision
) -> Flags:
    if precision.dtype != "float32":  # a recurrent state is float32, and can round while no value around it does
        rounding = limits.ROUNDING["float32"] * limits.ALONE
        distance = np.where(has_role(checkpoints, roles.STATE) & (distance < rounding), 0, distance)
    before = _largest_before(distance)
    before[:, :1] = np.nan
    return np.asarray((before == 0) | (np.isnan(before) & rows.lockstep[:, None]))


def _flip_sizes(distance: Matrix, checkpoints: Sequence[Checkpoint], precision: Precision) -> Matrix:
    """The floor of a row for which rounding may have changed a discrete choice, and otherwise 0."""
    sizes = np.zeros(distance.shape, np.float32)
    choices = np.flatnonzero([each.discrete for each in checkpoints[:-1]])
    routes = np.flatnonzero(has_role(checkpoints, roles.ROUTE))
    sizes[np.isnan(distance[:, routes]).any(1) if len(routes) else slice(None)] = limits.UNSEEN_FLIP
    sizes[:, choices + 1] = np.where(distance[:, choices] != 0, limits.SEEN_FLIP, sizes[:, choices + 1])
    return sizes * np.float32(precision.flip_scale)


def _gap_bound(peaks: Matrix, checkpoints: Sequence[Checkpoint], ending: Floats) -> Floats:
    """From the healthy noise of the logits, and never from the row's own."""
    peak = peaks[:, has_role(checkpoints, roles.LOGITS)].max(1, initial=0).astype(np.float64)
    usual = np.median(peak[peak > 0]) if peak.any() else limits.USUAL_LOGIT
    return np.asarray(limits.GAP * (ending[-1] if len(ending) else np.inf) * np.fmax(peak, usual))


def _sharp_attention(
    error: Matrix, distances: Distances, checkpoints: Sequence[Checkpoint], rows: ComparedRows, precision: Precision
) -> Matrix:
    """The floor just after each cache row. Attention magnifies its keys' rounding by the square of their size.

    How large a key may be depends on the model's scale, which its other layers show. And as rounding hits all rows, the
    median one shows how much there is.
    """
    floor, keys = np.zeros_like(error), np.flatnonzero(has_role(checkpoints[:-1], roles.KV))
    if not len(keys):
        return floor
    peaks, off = distances.peak[:, keys].clip(max=1e6), _in_context(distances.distance[:, keys], rows.reqs)
    mild = np.sort(peaks, 1)[:, (len(keys) - 1) // 2, None].clip(min=limits.MILD_KEY)
    # Other code may round the scores themselves, even where the keys are identical.
    rounding = np.fmin(precision.rounding, off / limits.ONSET if precision.same_code else np.inf)
    shown = medians(error[:, keys + 1], error[:, keys + 1] > 0) * limits.SHARP_OVER_MEDIAN
    floor[:, keys + 1] = np.minimum(rounding * np.square(peaks / mild), shown)
    return floor


def _settled(distance: Matrix, checkpoints: Sequence[Checkpoint]) -> Flags:
    """Where no flipped route is to blame: the row, its routes included, is bit-identical up to an op on it alone."""
    settled = np.zeros(distance.shape, bool)
    if (is_route := has_role(checkpoints, roles.ROUTE)).any():
        settled[:, 1:] = np.fmax.accumulate(distance[:, :-1], 1) == 0
        routes = np.flatnonzero(is_route[:-1])
        settled[:, routes + 1] &= ~np.isnan(distance[:, routes])
    mlp_edges = has_role(checkpoints, roles.BLOCK_IN, roles.BLOCK_OUT) & np.array(
        [each.block == roles.MLP for each in checkpoints], bool
    )
    after_heads = np.roll(has_role(checkpoints, roles.HEADS) & ~np.isnan(distance), 1, 1)
    settled &= mlp_edges | after_heads | has_role(checkpoints, roles.ROUTE, roles.RESIDUAL)
    return settled


def _layers_crossed(checkpoints: Sequence[Checkpoint]) -> Matrix:
    """How many layers round unseen before each checkpoint. None do where the blocks' edges are compared."""
    crossed = np.zeros(len(checkpoints), np.float32)
    if has_role(checkpoints, roles.BLOCK_IN).any():
        return crossed
    last = 0
    for at, checkpoint in enumerate(checkpoints):
        crossed[at] = limits.MOST_HIDDEN_LAYERS if checkpoint.layer is None else checkpoint.layer - last
        if checkpoint.role == roles.KV:  # a recurrent state is seen on few rows
            last = checkpoint.layer or 0
    return crossed.clip(0, limits.MOST_HIDDEN_LAYERS)
