"""Weights that an engine keeps as fp8 although their bytes are another type's. Their scales' count gives them away."""

import math
from collections.abc import Sequence

from .weights import Weight

E8M0, BYTES = "float8_e8m0fnu", "uint8"
_FP8 = "float8_e4m3fn"
_ITEMSIZES = {_FP8: 1, BYTES: 1, "int8": 1, "float4_e2m1fn_x2": 1, "int32": 4}
# A block has 16 four-bit values in NVFP4, whose scales are fp8. In MXFP4 and MXFP8 it has 32 values.
_NVFP4_BYTES, _MXFP4_BYTES, _MXFP8_BYTES = 8, 16, 32


def true_dtypes(weights: Sequence[Weight]) -> dict[str, str]:
    """By name, for those whose dtype is not what they hold."""
    by_name, found = {weight.name: weight for weight in weights}, {}
    for scale in weights:
        stem, marked, _ = scale.name.rpartition("_scale")
        if not marked or scale.dtype != _FP8 or not math.prod(scale.shape):
            continue
        if (values := by_name.get(stem)) is None or values.dtype not in _ITEMSIZES:
            continue
        block_bytes = math.prod(values.shape) * _ITEMSIZES[values.dtype] / math.prod(scale.shape)
        if block_bytes in (_MXFP4_BYTES, _MXFP8_BYTES):
            found[scale.name] = E8M0
        if block_bytes in (_NVFP4_BYTES, _MXFP4_BYTES) and values.dtype == _FP8:
            found[values.name] = BYTES
    return found
