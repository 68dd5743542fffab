"""Compares a quantized weight with its source: after its scales are applied, is it off by more than rounding?"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.findings import DamageError, fault
from tapreport.analyze.weights.quantized.parts import QuantizedWeight, quantized_weights, scales_of
from tapreport.analyze.weights.quantized.scheme import Scheme
from tapreport.analyze.weights.quantized.values import Dequantizer, UndecodableError
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import Box, Index, earliest
from tapreport.analyze.weights.views import transposed
from tapreport.analyze.weights.work import Job, Workers

from .sides import WeightsSide
from .spellings import common_name

# Rounding to nearest is off by at most half a step, which is 1.73 times its mean error. Calibration clips some more.
TENSOR_LIMIT, ROW_LIMIT = 2.0, 3.0
# However coarse the steps are, a weight that is off by this share of its size is lost.
LARGEST_SHARE = 0.6
_SCALE_PRECISION = 2.0**-8  # a scale may have been rounded to bfloat16 after it was used


@dataclass(frozen=True, eq=False)
class QuantizedPair:
    name: str
    source: Tensor
    weight: QuantizedWeight
    side: str  # the quantized one
    scheme: Scheme | None


@dataclass(frozen=True)
class _Error:
    """Sums of squares."""

    source: float = 0
    error: float = 0
    rounding: float = 0  # the error that rounding to nearest would give
    rows: int = 0  # those that are off by more than rounding
    first: Index | None = None
    undecodable: str | None = None

    def __add__(self, other: "_Error") -> "_Error":
        sums = self.source + other.source, self.error + other.error, self.rounding + other.rounding
        why = self.undecodable or other.undecodable
        return _Error(*sums, self.rows + other.rows, earliest(self.first, other.first), why)

    @property
    def is_faithful(self) -> bool:
        bound = min(TENSOR_LIMIT**2 * self.rounding, LARGEST_SHARE**2 * self.source if self.source else math.inf)
        return self.error <= bound and not self.rows

    def share(self, squares: float) -> float:
        return math.sqrt(squares / self.source) if self.source else 0.0


def merge_quantized(side: WeightsSide, other: WeightsSide) -> None:
    """Where the other side has a float weight, this side's codes and scales count as one tensor of its name."""
    found = quantized_weights(side.tensors)
    if not found:
        return
    theirs = quantized_weights(other.tensors)
    plain = other.tensors.keys() - theirs.keys() - other.quantized.keys()
    floats = {common_name(name) for name in plain if other.tensors[name].dtype.kind == "float"}
    for name, weight in found.items():
        if weight.codes and weight.scale and weight.is_compressed and common_name(name) in floats:
            for key in weight.keys:
                del side.tensors[key]
            side.tensors[name], side.quantized[name] = weight.codes, weight
    if side.quantized and not theirs:  # those of the KV cache
        side.outside |= {name for name in scales_of(side.tensors) if name.endswith((".k_scale", ".v_scale"))}


def compare_quantized(workers: Workers, pairs: list[QuantizedPair], is_rescaled: bool) -> list[Finding]:
    """Those that are wrong come first. `is_rescaled` says that norms differ too."""
    findings, faithful = [], dict[QuantizedPair, _Error]()
    for pair, error in workers.fold(
        "dequantize", sum(pair.source.nbytes for pair in pairs), pairs, _jobs, operator.add
    ):
        if isinstance(error, DamageError):
            findings.append(error.finding(pair.name))
        elif error and error.is_faithful and not error.undecodable:
            faithful[pair] = error
        elif error:
            findings.append(_finding(pair, error, is_rescaled))
    for side, source in (("B", "A"), ("A", "B")):
        if errors := {pair.name: error for pair, error in faithful.items() if pair.side == side}:
            widest = max(errors.values(), key=lambda error: error.share(error.error))
            title = f"{count(len(errors), 'tensor')} faithfully quantized in {side}"
            message = (
                f"{side} is {source} quantized, in {{}}. With the scales applied, the largest error is "
                f"{widest.share(widest.error):.2%}, where rounding gives {widest.share(widest.rounding):.2%}."
            )
            findings.append(weights_finding(list(errors), "quantized", "fault", title, message))
    return findings


def _jobs(pair: QuantizedPair) -> Iterator[Job[_Error]]:
    source, shape = pair.source, pair.weight.shape(4)
    if len(source.words) == 3 and (pair.weight.packing == "fp4_blocks" or shape != source.words):
        source = transposed(source) if shape == transposed(source).words else source  # as gpt-oss holds its experts
    try:
        dequantizer = Dequantizer(pair.weight, source.words, pair.scheme)
    except UndecodableError as why:
        yield Job(0, partial(_Error, undecodable=str(why)))
        return
    for box in dequantizer.boxes():
        yield Job(box.volume * source.dtype.size, partial(_measure, source, dequantizer, box))


def _measure(source: Tensor, dequantizer: Dequantizer, box: Box) -> _Error:
    try:
        rows = dequantizer.read(box)
    except UndecodableError as why:
        return _Error(undecodable=str(why))
    wanted = source.dtype.widen(source.read(box)).reshape(box.size[-2:])
    steps = np.broadcast_to(rows.gaps * rows.scales, wanted.shape)
    sizes, errors = np.square(wanted).sum(axis=1), np.square(rows.codes * rows.scales - wanted).sum(axis=1)
    rounding = np.square(steps).sum(axis=1) / 12 + sizes * _SCALE_PRECISION**2
    wrong = np.flatnonzero(~(errors <= ROW_LIMIT**2 * rounding) | ~np.isfinite(errors))
    first = box.index_of(int(wrong[0]) * box.size[-1])[:-1] if len(wrong) else None
    return _Error(float(sizes.sum()), float(errors.sum()), float(rounding.sum()), len(wrong), first)


def _finding(pair: QuantizedPair, error: _Error, is_rescaled: bool) -> Finding:
    name, file = pair.name, pair.weight.codes.file_at() if pair.weight.codes else None
    if error.undecodable:
        message = f"{name} is quantized in {pair.side}, and its scales could not be applied: {error.undecodable}."
        return fault("dtype_differs", f"{name} is quantized in {pair.side}", message, tensor=name, file=file)
    off, rounding = error.share(error.error), error.share(error.rounding)
    if off <= LARGEST_SHARE:
        distance = f"{off:.2%} from its source, where rounding gives {rounding:.2%}"
    elif math.isfinite(off):
        distance = f"nothing like its source: the error is {off:.3g} times its size"
    else:
        distance = "not finite, or its source is not"
    message = f"With its scales applied, {name} in {pair.side} is {distance}."
    if error.rows:
        message += f" It is beyond rounding in {count(error.rows, 'row')}, the first at {list(error.first or ())}."
    if is_rescaled:
        message += " Norms differ too: AWQ and SmoothQuant move factors between layers, which would explain it."
    evidence = {"error": off, "rounding": rounding, "rows": error.rows, "index": error.first, "side": pair.side}
    title = f"{name} is not its source quantized"
    return fault("wrongly_quantized", title, message, tensor=name, file=file, evidence=evidence)
