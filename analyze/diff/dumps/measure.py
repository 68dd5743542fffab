"""How far apart two vectors are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tapreport.tap.format import roles
from tapreport.tap.format.records import Checkpoint


@dataclass(frozen=True)
class Measure:
    checkpoint: str
    above: bool
    integer: bool
    elements: int
    differing: int
    nonfinite: int = 0
    # Over the finite elements. Integer checkpoints have none of these.
    max_abs: float | None = None
    rel: float | None = None  # |A - B| / |B|
    cosine: float | None = None
    peak: float | None = None  # B's largest magnitude
    norms: tuple[float, float] = (0, 0)
    noise: float | None = None  # the floor, if that judged it


def measure(checkpoint: Checkpoint, a: Tensor, b: Tensor, threshold: float) -> Measure:
    name = checkpoint.name
    if not (a.is_floating_point() or b.is_floating_point()):
        differing = int((a.long() != b.long()).sum())
        return Measure(name, differing > 0 and checkpoint.role != roles.ADDRESSES, True, len(a), differing)
    a, b = a.double(), b.double()
    finite = a.isfinite() & b.isfinite()
    nonfinite = int((~finite & ~(a.isneginf() & b.isneginf())).sum())  # -inf on both sides is a mask
    differing = int((a != b).sum())
    a, b = a.where(finite, 0), b.where(finite, 0)
    error, norm_a, norm_b = (float(torch.linalg.vector_norm(x)) for x in (a - b, a, b))
    rel = error / norm_b if norm_b else (torch.inf if error else 0.0)
    cosine = float(a @ b) / (norm_a * norm_b) if norm_a and norm_b else float(norm_a == norm_b)
    max_abs, peak = float((a - b).abs().max()), float(b.abs().max())
    return Measure(
        name,
        nonfinite > 0 or rel > threshold,
        False,
        len(a),
        differing,
        nonfinite,
        max_abs,
        rel,
        cosine,
        peak,
        (norm_a, norm_b),
    )
