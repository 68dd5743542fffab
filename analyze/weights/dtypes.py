"""Element types. Tensors are read as raw unsigned words, and decoded only where a value is needed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Dtype:
    name: str  # as torch spells it
    size: int  # bytes in a word
    kind: Literal["float", "integer", "complex", "opaque"]
    native: str | None = None  # numpy's name, where it has one
    mantissa: int = 0  # bits
    bias: int = 0  # of the exponent
    specials: Literal["ieee", "top_nan", "sign_nan", "none"] = "ieee"  # which codes are not finite
    lanes: int = 1  # values in a word

    @property
    def word(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.size}" if self.size <= 8 else f"V{self.size}")

    @property
    def is_raw(self) -> bool:
        """Its values mean little without a scale, so none of them counts as large."""
        return self.kind == "integer" or self.size == 1

    @property
    def largest(self) -> float:
        """The largest finite value of a float type."""
        if self.size == 1:
            return float(self._values[np.isfinite(self._values)].max())
        return float((2 - 2.0**-self.mantissa) * 2.0**self.bias)

    def unpack(self, words: Array) -> Array:
        """One code for each value. Packed fp4 holds its first value in the low four bits."""
        return words if self.lanes == 1 else np.stack([words & 15, words >> 4], axis=-1).reshape(*words.shape[:-1], -1)

    def decode(self, codes: Array) -> Array:
        """Exact values, in a type that numpy can compute with."""
        if self.native:
            return codes.view(self.native)
        if self.name == "bfloat16":
            return np.left_shift(codes, 16, dtype=np.uint32).view(np.float32)
        return self._values[codes]

    def widen(self, codes: Array) -> Array:
        return self.decode(codes).astype(np.complex128 if self.kind == "complex" else np.float64)

    def round(self, values: Array) -> Array:
        """The nearest values of this float type, ties to even, as if its exponent had no upper end."""
        step = np.maximum(np.frexp(values)[1] - 1, 1 - self.bias) - self.mantissa
        rounded: Array = np.ldexp(np.rint(np.ldexp(values, -step)), step)
        return rounded

    def spacing(self, values: Array) -> Array:
        """At least the gap between neighbours of this float type, around each value."""
        gaps: Array = np.maximum(np.abs(values), 2.0 ** (1 - self.bias)) * 2.0**-self.mantissa
        return gaps

    @cached_property
    def _values(self) -> Array:
        codes = np.arange(1 << 8 // self.lanes)
        if not self.mantissa:  # E8M0: an exponent alone
            return np.where(codes == 255, np.nan, np.ldexp(1.0, codes - self.bias))
        sign = len(codes) // 2
        exponent, fraction = np.divmod(codes % sign, 1 << self.mantissa)
        digits = fraction + np.where(exponent > 0, 1 << self.mantissa, 0.0)
        values: Array = np.ldexp(digits, np.maximum(exponent, 1) - self.bias - self.mantissa)
        if self.specials == "ieee":
            top = exponent == exponent.max()
            values[top] = np.where(fraction[top] == 0, np.inf, np.nan)
        elif self.specials != "none":
            values[[sign - 1, -1] if self.specials == "top_nan" else sign] = np.nan
        values[sign:] *= -1
        return values


def opaque(name: str) -> Dtype:
    """A type whose bytes can be compared, but not decoded."""
    return Dtype(name, 1, "opaque", "u1")


BY_SAFETENSORS_NAME = {
    "F64": Dtype("float64", 8, "float", "<f8", 52, 1023),
    "F32": Dtype("float32", 4, "float", "<f4", 23, 127),
    "F16": Dtype("float16", 2, "float", "<f2", 10, 15),
    "BF16": Dtype("bfloat16", 2, "float", None, 7, 127),
    "F8_E4M3": Dtype("float8_e4m3fn", 1, "float", None, 3, 7, "top_nan"),
    "F8_E4M3FNUZ": Dtype("float8_e4m3fnuz", 1, "float", None, 3, 8, "sign_nan"),
    "F8_E5M2": Dtype("float8_e5m2", 1, "float", None, 2, 15),
    "F8_E5M2FNUZ": Dtype("float8_e5m2fnuz", 1, "float", None, 2, 16, "sign_nan"),
    "F8_E8M0": Dtype("float8_e8m0fnu", 1, "float", None, 0, 127, "top_nan"),
    "F4": Dtype("float4_e2m1fn_x2", 1, "float", None, 1, 1, "none", lanes=2),
    "C64": Dtype("complex64", 8, "complex", "<c8"),
    "C128": Dtype("complex128", 16, "complex", "<c16"),
    "BOOL": Dtype("bool", 1, "integer", "u1"),
    **{f"I{8 * size}": Dtype(f"int{8 * size}", size, "integer", f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": Dtype(f"uint{8 * size}", size, "integer", f"<u{size}") for size in (1, 2, 4, 8)},
}
BY_NAME = {dtype.name: dtype for dtype in BY_SAFETENSORS_NAME.values()}
