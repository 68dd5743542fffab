"""The noise floor: how far rounding alone typically puts two runs apart, for each row and checkpoint.

docs/noise.md has the calibration.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tapreport.tap.format import roles
from tapreport.tap.format.fingerprints import UNITS_PER_NORM
from tapreport.tap.format.records import Checkpoint, Header, has_role
from tapreport.tap.format.types import Flags, Floats, Ints, Matrix

from .bounds import rounding_dtype
from .distance import Distances

STORAGE_ERROR = 1 / UNITS_PER_NORM
_MINIMUM = {"float32": 5e-5, "float16": 2**-10, "bfloat16": 2**-7}
_QUANTIZED = 2**-4
_AFTER_A_ROUTER = 0.06
_PER_POSITION = 1e-7  # RoPE's angles are float32 products, and two formulas for a frequency round differently
_MOST_GROWTH = 16  # times the minimum. Without a limit, an error that grows slowly would raise its own floor forever.
_MOST_HIDDEN_LAYERS = 3
_UNSTEADY = 3  # times the median row's error
_MILD_KEY = 10  # attention's scores, and so their rounding, grow as the square of larger keys


@dataclass(frozen=True)
class Precision:
    """What two runs' rounding depends on."""

    dtype: str  # the coarsest in either
    moe: bool = False
    quantized: bool = False
    same_code: bool = False  # so that an exact tie falls the same way

    @classmethod
    def of(cls, *headers: Header) -> Self:
        dtype = rounding_dtype(*headers)
        alike = all(_code(each) == _code(headers[0]) for each in headers)
        return cls(dtype, any(each.moe for each in headers), any(each.quantized for each in headers), alike)

    @property
    def flips_routes(self) -> bool:
        """Whether rounding is coarse enough to send a token to other experts."""
        return self.moe and (self.dtype != "float32" or self.quantized)

    @property
    def rounding(self) -> float:
        return _QUANTIZED if self.quantized else _MINIMUM[self.dtype]

    def minimum(self, checkpoints: Sequence[Checkpoint]) -> Floats:
        least = self.rounding * (1 + _layers_crossed(checkpoints))
        return np.where(self.after_a_router(checkpoints), least.clip(min=_AFTER_A_ROUTER), least)

    def after_a_router(self, checkpoints: Sequence[Checkpoint]) -> Flags:
        """The checkpoints that a flipped route can reach, from this row or from one that it attends to."""
        routers = [at for at, each in enumerate(checkpoints) if each.block == roles.MOE]
        before = routers or [
            at for at, each in enumerate(checkpoints) if (each.role, each.block) == (roles.BLOCK_IN, roles.MLP)
        ]
        if before:
            return np.asarray((np.arange(len(checkpoints)) > before[0]) & self.flips_routes)
        return np.array([each.layer != 0 and self.flips_routes for each in checkpoints], bool)


@dataclass(frozen=True)
class Floor:
    error: Matrix  # the distance, less what storing the sketches can add. NaN for ids that rounding may flip.
    growth: Matrix  # no larger than the error
    noise: Matrix
    # Where rounding can hit one row hard: a few neurons make a massive activation, a route flips, or the row has
    # already magnified it far more than the others.
    erratic: Flags
    stretched: Flags  # where only the row's length is off
    # For each checkpoint: whether it sees the layer before it only through the residual stream, which dilutes a fault.
    # The first two layers are left out, as rounding itself sets in there.
    via_residual: Flags

    @classmethod
    def of(
        cls,
        distances: Distances,
        checkpoints: Sequence[Checkpoint],
        positions: Ints,
        precision: Precision,
        gap: Matrix | None = None,
    ) -> Self:
        """`gap` is between a reference in float32 and in the serving dtype.

        Without one, the floor is the largest distance that the row had at an earlier checkpoint:
        rounding grows by degrees, and a fault jumps.
        """
        error = (distances.distance - ~distances.exact * np.float32(STORAGE_ERROR)).clip(min=0)
        settled, routed = _settled(distances.distance, checkpoints), precision.after_a_router(checkpoints)
        error[np.array([each.discrete for each in checkpoints], bool) & ~(settled & precision.same_code)] = np.nan
        minimum = np.where(settled, precision.rounding, precision.minimum(checkpoints)).astype(np.float32)
        least = minimum + (positions[:, None] * _PER_POSITION).astype(np.float32)
        earlier = _largest_before(error)
        inherited = _with_sharp_attention(earlier, distances.peak, checkpoints, precision)
        noise = np.fmax(least, np.minimum(inherited, least * _MOST_GROWTH))
        if gap is not None:
            known = np.isfinite(gap) & ~np.isnan(error)
            measured = np.maximum(np.maximum(np.where(known, gap, 0), _medians(gap, known)), least)
            # The engine's routes flip on other rows than the reference's do.
            noise = np.where(~known.any(0) | routed, np.maximum(measured, noise), measured)
        unsteady = (earlier > _UNSTEADY * _medians(earlier, ~np.isnan(error))) & (earlier > least)
        # Such a row may be on the verge of a massive activation. If only one run tips over, the rest of it is lost.
        noise = np.fmax(noise, _largest_before(np.where(unsteady & distances.spiky & np.isfinite(error), error, 0)))
        for checkpoint_index in np.flatnonzero(has_role(checkpoints, roles.LOGITS)):
            noise[:, checkpoint_index] *= _cancelled(
                distances.peak[:, checkpoint_index], ~np.isnan(error[:, checkpoint_index])
            )
        erratic = distances.spiky | (routed & ~settled) | unsteady
        via_residual = (_layers_crossed(checkpoints) == 1) & np.array(
            [(each.layer or 0) > 1 for each in checkpoints], bool
        )
        return cls(error, distances.growth.clip(-error, error), noise, erratic, distances.stretched, via_residual)


def _code(header: Header) -> object:
    return header.versions, header.sizes.tp, [header.engine.get(key) for key in ("model_class", "attention_backend")]


def _largest_before(error: Matrix) -> Matrix:
    largest = np.zeros_like(error)
    largest[:, 1:] = np.fmax.accumulate(error[:, :-1], 1)
    return largest


def _medians(values: Matrix, known: Flags) -> Matrix:
    """Of each checkpoint's rows."""
    columns = zip(values.T, (known & ~np.isnan(values)).T, strict=True)
    return np.array([np.median(own[ok]) if ok.any() else 0 for own, ok in columns], np.float32)


def _cancelled(peaks: Matrix, known: Flags) -> Matrix:
    """Some models add a large constant to most rows' logits. A row without it has the same error, on far less."""
    usual = np.median(peaks[known]) if known.any() else 0
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(usual / peaks, nan=1).clip(1, _MOST_GROWTH), np.float32)


def _with_sharp_attention(
    earlier: Matrix, peaks: Matrix, checkpoints: Sequence[Checkpoint], precision: Precision
) -> Matrix:
    """The rounding that each checkpoint takes over from those before it."""
    inherited = earlier.copy()
    for checkpoint_index in np.flatnonzero(has_role(checkpoints[:-1], roles.KV)):
        sharpened = precision.rounding * np.square(peaks[:, checkpoint_index].clip(max=1e6) / _MILD_KEY)
        inherited[:, checkpoint_index + 1] = np.fmax(inherited[:, checkpoint_index + 1], sharpened)
    return inherited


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
    settled &= mlp_edges | has_role(checkpoints, roles.ROUTE, roles.RESIDUAL)
    return settled


def _layers_crossed(checkpoints: Sequence[Checkpoint]) -> Floats:
    """How many layers round unseen before each checkpoint. None do where the blocks' edges are compared."""
    crossed = np.zeros(len(checkpoints))
    if has_role(checkpoints, roles.BLOCK_IN).any():
        return crossed
    last = 0
    for at, checkpoint in enumerate(checkpoints):
        crossed[at] = _MOST_HIDDEN_LAYERS if checkpoint.layer is None else checkpoint.layer - last
        if checkpoint.role == roles.KV:  # a recurrent state is seen on few rows
            last = checkpoint.layer or 0
    return crossed.clip(0, _MOST_HIDDEN_LAYERS)
