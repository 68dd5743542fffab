"""Quantization scales that are zero, and NaN that hides in an integer type."""

import operator
from dataclasses import replace

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.quantized.parts import QuantizedWeight, scales_of
from tapreport.analyze.weights.quantized.scheme import Scheme, read_scheme
from tapreport.analyze.weights.quantized.values import Dequantizer, UndecodableError, scale_dtype
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import Box
from tapreport.analyze.weights.work import Workers

from .dead import is_zero
from .finite import NonFinite, finite_jobs


def bad_scales(workers: Workers, weights: Weights) -> list[Finding]:
    scales = {
        tensor: weight
        for name, weight in scales_of(weights.tensors).items()
        if (tensor := weights.tensors[name]).elements and not tensor.unreadable and not _is_nested(weight)
    }
    if not scales:
        return []
    scheme = read_scheme(weights)
    problems = workers.each("scales", list(scales), lambda t: t.nbytes, lambda t: _zeros(t, scales[t], scheme))
    findings = [
        fault("bad_scale", f"{t.name} is zero", f"{t.name} {problem}.", tensor=t.name, file=t.file_at())
        for t, problem in problems
        if isinstance(problem, str)
    ]
    exponents = [replace(tensor, dtype=scale_dtype(tensor)) for tensor in scales if scale_dtype(tensor) != tensor.dtype]
    for tensor, found in workers.fold("scales", sum(t.nbytes for t in exponents), exponents, finite_jobs, operator.add):
        if isinstance(found, NonFinite) and found.first is not None:
            finding = found.finding(tensor, is_state=False)
            findings.append(replace(finding, message=f"{finding.message} In an MX scale, 255 is NaN."))
    return findings


def _is_nested(weight: QuantizedWeight | None) -> bool:
    """bitsandbytes may quantize its scales too."""
    return bool(weight and weight.packing == "bnb4" and weight.scale and weight.scale.dtype.kind == "integer")


def _zeros(scale: Tensor, weight: QuantizedWeight | None, scheme: Scheme | None) -> str | None:
    if is_zero(scale, Box.whole(scale.words)):
        return "is zero" if scale.elements == 1 else "is all zeros"
    # A block of zeros may have a scale of zero, and a narrower type rounds a small scale to zero.
    if scale.dtype.name not in ("float32", "bfloat16") or all(scale.read(box).all() for box in scale.tiles()):
        return None
    if weight is None or not (shape := weight.shape(scheme.bits if scheme else None)):
        return None
    try:
        dequantizer = Dequantizer(weight, shape, scheme)
        for box in dequantizer.boxes():
            rows = dequantizer.read(box)
            if (lost := np.broadcast_to((rows.scales == 0) & (rows.codes != 0), box.size[-2:])).any():
                return f"is zero for weights that are not, the first at {list(box.index_of(int(lost.argmax())))}"
    except UndecodableError:
        return None
    return None
