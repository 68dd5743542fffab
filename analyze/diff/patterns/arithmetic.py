"""Patterns in which every value stays in its place."""

import math

import numpy as np

from tapreport.analyze.result.phrases import count
from tapreport.tap.format import roles
from tapreport.tap.noise import limits

from .case import Case, Pattern, length, mostly


def nonfinite(case: Case) -> Pattern | None:
    bad, good = int(case.bad.nonfinite[0]), int(case.good.nonfinite[0])
    if not (bad or good):
        return None
    values = count(bad or good, "NaN or infinite value")
    sentence = f"The row holds {values}." if bad else f"The row is finite, and its counterpart holds {values}."
    return Pattern("nonfinite", sentence, {"values": bad or good})


def zeroed(case: Case) -> Pattern | None:
    return Pattern("zeroed", "It is zeroed.") if mostly((case.bad.norms == 0) & (case.good.norms > 0)) else None


def scaled(case: Case) -> Pattern | None:
    good, bad = case.good, case.bad
    ratios = bad.norms / good.norms.clip(min=1e-30) * np.sign((bad.values * good.values).sum(1))
    factor = float(np.median(ratios))
    if not factor or not case.fits(case.left_by(factor * good.values)):
        return None
    said = f"It is scaled by {_digits(factor)}"
    if case.tp > 1 and math.isclose(factor, case.tp, rel_tol=0.02):
        return Pattern("scaled", f"{said}, which is the TP size: was it all-reduced twice?", {"factor": factor})
    if case.tp > 1 and math.isclose(factor, 1 / case.tp, rel_tol=0.02):
        return Pattern("scaled", f"{said}, one over the TP size: was it averaged over ranks?", {"factor": factor})
    if case.checkpoint.role == roles.LOGITS and factor > 0:
        return temperature(factor)
    return Pattern("scaled", f"{said}.", {"factor": factor})


def temperature(factor: float) -> Pattern:
    sentence = f"The logits are scaled by {_digits(factor)}, as by a temperature of {_digits(1 / factor)}."
    return Pattern("temperature", sentence, {"factor": factor, "temperature": 1 / factor})


def offset(case: Case) -> Pattern | None:
    good = case.good.values
    added = case.bad.values - good
    if case.exact and case.fits(case.left_by(good + (amount := float(added.mean())))):
        return Pattern("offset", f"It is offset by {amount:.3g} in every element.", {"offset": amount})
    # Rows that are much alike differ alike under any fault.
    variety = length(good - good.mean(0)) / case.good.norms.clip(min=1e-30)
    if len(good) >= limits.FEWEST_FOR_AN_OFFSET and case.fits(case.left_by(good + added.mean(0)), variety):
        return Pattern("offset", "It is offset by the same vector in every row, as by a wrong bias.")
    return None


def _digits(factor: float) -> str:
    """Enough of them to tell it from 1."""
    return f"{factor:.{3 if abs(factor - 1) > 0.02 else 5}g}"
