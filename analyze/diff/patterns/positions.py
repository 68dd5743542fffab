"""Patterns in which values are in the wrong place, or wrong in one place only."""

from dataclasses import replace

import numpy as np

from tapreport.tap.format import roles
from tapreport.tap.format.types import Floats
from tapreport.tap.noise import limits

from .arithmetic import scaled, zeroed
from .case import Case, Pattern, Side, length, mostly

_COLUMNS_MATCHED = 32


def confined(case: Case) -> Pattern | None:
    splits = {
        "head": (_by_head(case, case.good), _by_head(case, case.bad)),
        "shard": (case.good.shards, case.bad.shards),
    }
    for unit, (good, bad) in splits.items():
        if good is None or bad is None or good.shape != bad.shape or good.shape[1] < 2:
            continue
        errors = length(bad - good)
        worst = int(errors.sum(0).argmax())
        if case.fits(length(np.delete(errors, worst, 1)) / case.bad.norms.clip(min=1e-30), 0.5):
            part = replace(case, good=Side.of(good[:, worst]), bad=Side.of(bad[:, worst]))
            how = f" {inner.sentence}" if (inner := zeroed(part) or scaled(part)) else ""
            return Pattern(f"one_{unit}", f"It is confined to {unit} {worst} of {good.shape[1]}.{how}", {unit: worst})
    return None


def swapped_halves(case: Case) -> Pattern | None:
    within_heads = "Each head's key and value" if case.checkpoint.role == roles.KV else "The halves of each head"
    whole = case.good.values[:, None] if case.exact else None
    for what, parts in (("Its two halves", whole), (within_heads, _by_head(case, case.good))):
        if parts is not None and not parts.shape[2] % 2:
            swapped = np.roll(parts, parts.shape[2] // 2, 2).reshape(len(parts), -1)
            if case.fits(case.left_by(swapped)):
                return Pattern("swapped_halves", f"{what} are swapped.")
    return None


def borrowed(case: Case) -> Pattern | None:
    if case.others is None or not len(case.others.values):
        return None
    nearest = np.array([length(case.others.values - row).argmin() for row in case.bad.values])
    left = case.left_by(case.others.values[nearest])
    if not case.fits(left, 0.5) or left[0] > case.distance[0] / 3:
        return None
    req, pos = case.others.where(int(nearest[0]))
    return Pattern("other_row", f"It is another row: that of {req} at position {pos}.", {"req": req, "pos": pos})


def permuted(case: Case) -> Pattern | None:
    good, bad = case.good, case.bad
    if not case.exact:
        changed = np.maximum(_change(good.norms, bad.norms), _change(good.peaks, bad.peaks))
        far = limits.PERMUTED_IF_ROTARY if case.checkpoint.rotary else limits.PERMUTED
        telling = len(changed) >= limits.FEWEST_FOR_AN_ORDER or case.noise.max() < limits.FINE_FLOOR
        if telling and mostly((case.distance > far) & (changed <= np.minimum(2 * case.noise, limits.KEPT_NORM))):
            sentence = "It looks permuted: its norm and its largest value are unchanged."
            return Pattern("permuted", sentence, needs_dumps=True)
        return None
    left = length(np.sort(bad.values) - np.sort(good.values)) / bad.norms.clip(min=1e-30)
    # Any two wide rows with one distribution are this close when they are sorted.
    by_chance = limits.SORTED_BY_CHANCE / np.sqrt(good.values.shape[1])
    if case.fits(left, 0.1) and (mostly(left < by_chance) or _columns_match(case)):
        return Pattern("permuted", "It is permuted: the same values, in another order.")
    return None


def rotated(case: Case) -> Pattern | None:
    """Any other error of this size would lengthen the row by half its square."""
    kept = _change(case.good.norms, case.bad.norms) <= np.minimum(case.noise, case.distance**2 * limits.ROTATED_GROWTH)
    if case.checkpoint.rotary and len(kept) >= limits.FEWEST_FOR_AN_ORDER and mostly(kept):
        return Pattern("rotated", "It is turned and keeps its norm, as under RoPE with other positions or pairs.")
    return None


def _by_head(case: Case, side: Side) -> Floats | None:
    heads = case.checkpoint.heads
    if not (case.exact and heads) or side.values.shape[1] % heads:
        return None
    return side.values.reshape(len(side.values), heads, -1)


def _change(good: Floats, bad: Floats) -> Floats:
    return np.asarray(np.abs(bad - good) / good.clip(min=1e-30))


def _columns_match(case: Case) -> bool:
    """Whether the columns that changed most are other columns of the good rows."""
    good, bad = case.good.values.T, case.bad.values.T
    changed = bad[np.argsort(length(bad - good))[-_COLUMNS_MATCHED:]]
    left = np.array([length(good - column).min() for column in changed]) / length(changed).clip(min=1e-30)
    return good.shape[1] >= limits.FEWEST_FOR_AN_ORDER and mostly(left < limits.SAME_COLUMN)
