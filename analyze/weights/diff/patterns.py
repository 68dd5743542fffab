"""Names the way in which B's tensor differs from A's. A pattern must hold for every element, or it is not named."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tapreport.analyze.weights.dtypes import BY_NAME, Array, Dtype
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.tiles import slices
from tapreport.analyze.weights.views import transposed

from .difference import comparable, corner, corner_first, identical
from .llama import LLAMA_LAYOUT
from .pairing import Pair

# A fit to fewer values is chance.
FEWEST_VALUES = 4


@dataclass(frozen=True)
class WeightPattern:
    name: str
    title: str
    sentence: str
    other: str | None = None
    factor: float | None = None


def glance(tensor: Tensor) -> bytes:
    """A digest of the first values, to find where else they might be."""
    return hashlib.sha256(
        repr((tensor.dtype.name, tensor.words)).encode() + tensor.read(corner(tensor)).tobytes()
    ).digest()


def find_pattern(pair: Pair, suspects: list[Pair]) -> WeightPattern | None:
    """`suspects` are the pairs whose A starts as this one's B does."""
    a, b = pair.a, pair.b
    for other in suspects:
        if not identical(other.a, b):
            continue
        if (_is_distinctive(a) or _is_distinctive(b)) and identical(a, other.b):
            title = f"is swapped with {other.name}"
            return WeightPattern("swapped", title, f"It {title}.", other.name)
        if _is_distinctive(b):
            sentence = f"B holds A's {other.name} under this name."
            return WeightPattern("moved", f"holds {other.name}", sentence, other.name)
    if len(a.words) >= 2 and a.dtype.lanes == 1 and identical(transposed(a), b):
        return WeightPattern("transpose", "is transposed", "B is the transpose of A.")
    if pair.naive and identical(*pair.naive):
        if pair.layout == LLAMA_LAYOUT:
            sentence = "Its rows were copied as they were, without the permutation for the other rotary order."
            return WeightPattern("rotary_order", "is in the other rotary order", sentence)
        sentence = "The fused QKV was cut as Q;K;V, without undoing its interleaving by query group."
        return WeightPattern("qkv_interleaved", "is still interleaved", sentence)
    if not comparable(a, b):
        return None
    floats = a.dtype.kind == b.dtype.kind == "float" and a.dtype.lanes == 1
    return _cast(a, b) or ((_zeroed(a, b) or _plus_one(pair) or _scale(a, b)) if floats else None)


def _is_distinctive(tensor: Tensor) -> bool:
    """Tensors of zeros or of ones are equal without being copies of each other."""
    first = tensor.read(corner(tensor))[0]
    return tensor.elements >= FEWEST_VALUES and any(
        (tensor.read(box) != first).any() for box in corner_first(tensor, tensor)
    )


def _values(a: Tensor, b: Tensor) -> Iterator[tuple[Array, Array]]:
    for box in corner_first(a, b):
        for (_, part_a), (_, part_b) in zip(slices(a.read(box)), slices(b.read(box)), strict=True):
            yield a.dtype.widen(part_a), b.dtype.widen(part_b)


def _holds(a: Tensor, b: Tensor, test: Callable[[Array, Array], Array]) -> bool:
    return all((test(x, y) | (np.isnan(x) & np.isnan(y))).all() for x, y in _values(a, b))


def _is_cast(source: Tensor, result: Tensor, dtype: Dtype) -> bool:
    def fits(wide: Array, narrow: Array) -> Array:
        exact = dtype.kind != "float" or not dtype.mantissa or np.iscomplexobj(wide)
        rounded = wide if exact else dtype.round(wide)
        overflowed = False if exact else ~np.isfinite(narrow) & (np.abs(rounded) > dtype.largest)
        return np.asarray((rounded == narrow) | overflowed)

    return _holds(source, result, fits)


def _cast(a: Tensor, b: Tensor) -> WeightPattern | None:
    """Either side may be the rounded one, and may have been widened again afterwards."""
    precision = min(a.dtype.mantissa, b.dtype.mantissa) if a.elements >= FEWEST_VALUES else 0
    between = [BY_NAME[name] for name in ("bfloat16", "float16") if BY_NAME[name].mantissa < precision]
    for source, result, first, second in ((a, b, "A", "B"), (b, a, "B", "A")):
        for dtype in ([] if a.dtype == b.dtype else [result.dtype]) + between:
            if _is_cast(source, result, dtype):
                cast = f"cast to {dtype.name}" + ("" if dtype == result.dtype else " and back")
                return WeightPattern("cast", f"is {cast} in {second}", f"{second} is {first} {cast}.")
    return None


def _zeroed(a: Tensor, b: Tensor) -> WeightPattern | None:
    for label, zero, other in (("B", b, a), ("A", a, b)):
        # All ones against all zeros is a fresh 1+w norm.
        if _holds(zero, zero, lambda x, _: x == 0) and not _holds(other, other, lambda x, _: (x == 0) | (x == 1)):
            return WeightPattern("zeroed", f"is all zeros in {label}", f"{label} is all zeros.")
    return None


def _plus_one(pair: Pair) -> WeightPattern | None:
    """Some models store a norm's w and use 1+w."""
    if pair.a.elements < FEWEST_VALUES or not (len(pair.a.words) == 1 or "norm" in pair.name):
        return None
    for low, high, sentence in ((pair.a, pair.b, "B is 1 + A"), (pair.b, pair.a, "A is 1 + B")):
        if is_one_more(low, high):
            return WeightPattern(
                "one_plus_w", "is off by one: a 1+w norm", f"{sentence}: one side stores a 1+w norm as w."
            )
    return None


def is_one_more(low: Tensor, high: Tensor) -> bool:
    def fits(x: Array, y: Array) -> Array:
        slack = low.dtype.spacing(x) + high.dtype.spacing(y)
        return np.asarray((np.abs(y - x - 1) <= slack) & (slack < 0.5))

    return _holds(low, high, fits)


def _scale(a: Tensor, b: Tensor) -> WeightPattern | None:
    """Each element allows a range of factors, given rounding. A scale fits if the ranges share one, and it is not 1."""
    low, high, used = -math.inf, math.inf, 0
    for x, y in _values(a, b):
        telling = np.isfinite(x) & (x != 0)
        if not (np.isfinite(y) == np.isfinite(x)).all() or (np.abs(y[x == 0]) > b.dtype.spacing(x[x == 0])).any():
            return None
        x, y = x[telling], y[telling]
        ratio = y / x
        slack = (b.dtype.spacing(y) + np.abs(ratio) * a.dtype.spacing(x)) / np.abs(x) * 0.55
        low, high = max(low, (ratio - slack).max(initial=low)), min(high, (ratio + slack).min(initial=high))
        used += len(x)
        if not low <= high:
            return None
    if used < FEWEST_VALUES or low <= 1 <= high or low <= 0 <= high or not math.isfinite(high - low):
        return None
    factor = next(short for digits in range(1, 18) if low <= (short := float(f"{(low + high) / 2:.{digits}g}")) <= high)
    return WeightPattern("scale", f"is scaled by {factor:.9g}", f"B is A scaled by {factor:.9g}.", factor=factor)
