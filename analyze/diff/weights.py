"""The weights that differ between two runs."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from tapreport.analyze.reader.runs import Run
from tapreport.analyze.reader.weights import last_weights_record
from tapreport.tap.format.weights import Weight

# How far rounding each value to a dtype can move a norm. Adding the squares up in another order moves it less.
_NORM_TOLERANCE = {"float64": 1e-5, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}

Shards = dict[int, Weight]  # by tensor-parallel rank


@dataclass
class WeightsDiff:
    """Parameter names, in the model's order."""

    differ: list[str] = field(default_factory=list)
    identical: list[str] = field(default_factory=list)
    same_norm: list[str] = field(default_factory=list)  # sharded or rounded differently, so bits cannot be compared
    not_compared: list[str] = field(default_factory=list)  # in one run only, or padded or packed differently


def diff_weights(good: Run, bad: Run) -> WeightsDiff | None:
    """Compares the last weights that each run served with. None if either recorded none."""
    ours, theirs = _last_weights(good), _last_weights(bad)
    if not (ours and theirs and good.header and bad.header):
        return None
    result, sizes = WeightsDiff(), (good.header.sizes.tp, bad.header.sizes.tp)
    for name in ours | theirs:
        both = name in ours and name in theirs
        getattr(result, _verdict(ours[name], theirs[name], sizes) if both else "not_compared").append(name)
    return result


def _verdict(a: Shards, b: Shards, sizes: tuple[int, int]) -> str:
    first, second = next(iter(a.values())), next(iter(b.values()))
    if first.replicated and second.replicated:
        wholes = [first], [second]
        pairs = [(x, y) for x in a.values() for y in b.values()]
    else:
        wholes = list(a.values()), list(b.values())
        pairs = [(a[tp], b[tp]) for tp in a.keys() & b.keys()] if sizes[0] == sizes[1] else []
    if pairs and (first.dtype, first.shape) == (second.dtype, second.shape):
        return "identical" if all(x.hash == y.hash for x, y in pairs) else "differ"
    elements = [sum(math.prod(shard.shape) for shard in whole) for whole in wholes]
    if elements[0] != elements[1] or not {first.dtype, second.dtype} <= _NORM_TOLERANCE.keys():
        return "not_compared"
    norms = [math.hypot(*(shard.norm for shard in whole)) for whole in wholes]
    finite = [not any(shard.nonfinite for shard in whole) for whole in wholes]
    tolerance = max(_NORM_TOLERANCE[first.dtype], _NORM_TOLERANCE[second.dtype])
    close = math.isclose(*norms, rel_tol=tolerance, abs_tol=1e-7 * math.sqrt(elements[0]))
    return "same_norm" if close and finite[0] == finite[1] else "differ"


def _last_weights(run: Run) -> dict[str, Shards]:
    """The parameters of the first replica that is here."""
    found: dict[str, Shards] = defaultdict(dict)
    replica = min((header.coords.dp for header in run.headers.values()), default=0)
    for rank, header in run.headers.items():
        record = last_weights_record(run.segments[rank]) if header.coords.dp == replica else None
        for weight in record.tensors if record else ():
            if not weight.buffer:
                found[weight.name][header.coords.tp] = weight
    return dict(found)
