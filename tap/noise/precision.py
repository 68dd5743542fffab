"""What the rounding of two computations depends on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tapreport.tap.format import roles
from tapreport.tap.format.records import Checkpoint, Header
from tapreport.tap.format.types import Flags

from . import limits


def coarsest(*runs: tuple[str, object, str]) -> str:
    """The dtype whose rounding counts, given each run's dtype, cache dtype and device."""
    # GPU kernels multiply float32 as TF32, which has float16's mantissa.
    dtypes = [
        name
        for dtype, cache, device in runs
        for name in (dtype if dtype in limits.ROUNDING else "bfloat16", cache, None if device == "cpu" else "float16")
    ]
    return next(name for name in reversed(limits.ROUNDING) if name in dtypes)


@dataclass(frozen=True)
class Precision:
    dtype: str  # the coarsest in either
    moe: bool = False
    quantized: bool = False
    same_code: bool = False  # so that an exact tie falls the same way
    experts_per_token: int = limits.CALIBRATED_EXPERTS
    meets_ties: bool = False  # whether routes flip even in float32: it is rare, and a long run gets there
    has_indexer: bool = False  # whose fp8 values float32's rounding can tip, and so any route after it

    @classmethod
    def of(cls, *headers: Header) -> Self:
        dtype = coarsest(*((each.dtype, each.engine.get("cache_dtype"), each.device) for each in headers))
        alike = all(_code(each) == _code(headers[0]) for each in headers)
        stated = [count for each in headers if type(count := each.engine.get("experts_per_token")) is int and count > 0]
        facts = any(each.moe for each in headers), any(each.quantized for each in headers), alike
        return cls(dtype, *facts, min(stated, default=limits.CALIBRATED_EXPERTS))

    @property
    def flips_routes(self) -> bool:
        """Whether rounding is coarse enough to send a token to other experts."""
        return self.moe and (self._flips_in_any_layer or self.has_indexer)

    @property
    def _flips_in_any_layer(self) -> bool:
        return self.dtype != "float32" or self.quantized or self.meets_ties

    @property
    def rounding(self) -> float:
        return limits.QUANTIZED_ROUNDING if self.quantized else limits.ROUNDING[self.dtype]

    @property
    def widest_rounding(self) -> float:
        """What the median of several healthy rows stays under, at any depth."""
        return self.at_the_end * limits.DRIFT[8]

    @property
    def at_the_end(self) -> float:
        """The floor of the final hidden state and the logits, which flipped routes may set."""
        return max(self.rounding, self.flips_routes * self.flip_scale * limits.UNSEEN_FLIP)

    @property
    def flip_scale(self) -> float:
        """The fewer experts a token has, the more one of them counts."""
        return max(limits.CALIBRATED_EXPERTS / self.experts_per_token, 1)

    def after_a_router(self, checkpoints: Sequence[Checkpoint]) -> Flags:
        """The checkpoints that a flipped route can reach, from this row or from one that it attends to."""
        routers = [at for at, each in enumerate(checkpoints) if each.block == roles.MOE]
        before = routers or [
            at for at, each in enumerate(checkpoints) if (each.role, each.block) == (roles.BLOCK_IN, roles.MLP)
        ]
        reached = np.array([at > before[0] if before else each.layer != 0 for at, each in enumerate(checkpoints)], bool)
        if not self._flips_in_any_layer:
            reached &= np.logical_or.accumulate([each.block == roles.INDEXER for each in checkpoints], dtype=bool)
        return np.asarray(reached & self.flips_routes)


def _code(header: Header) -> object:
    return header.versions, header.sizes.tp, [header.engine.get(key) for key in ("model_class", "attention_backend")]
