"""The kernels for GPUs, in Triton. Importing them raises ImportError with a Triton that cannot compile them."""

import triton

from .cache_rows import hash_cache, sum_cache
from .fingerprints import fingerprint_cache, fingerprint_tensor
from .logits import fingerprint_logits, score_tokens, top_logits
from .rows import at

__all__ = [
    "BACKEND",
    "IS_INTERPRETED",
    "fingerprint_cache",
    "fingerprint_logits",
    "fingerprint_tensor",
    "hash_cache",
    "score_tokens",
    "sum_cache",
    "top_logits",
]

BACKEND = "triton"
IS_INTERPRETED = not isinstance(at, triton.JITFunction)
