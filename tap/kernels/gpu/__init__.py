"""The kernels for GPUs, in Triton."""

from .cache_rows import hash_cache, sum_cache
from .fingerprints import fingerprint_cache, fingerprint_tensor
from .logits import fingerprint_logits, score_tokens, top_logits

__all__ = [
    "BACKEND",
    "fingerprint_cache",
    "fingerprint_logits",
    "fingerprint_tensor",
    "hash_cache",
    "score_tokens",
    "sum_cache",
    "top_logits",
]

BACKEND = "triton"
