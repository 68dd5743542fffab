"""The 64-bit mixer behind fingerprints and prefix keys. Its constants are part of the file format."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .types import Hashes

# SplitMix64: its increment, then its finaliser's (shift, multiplier) rounds and closing shift.
GAMMA = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
LAST_SHIFT = 31


def finalize(x: Hashes) -> Hashes:
    for shift, multiplier in ROUNDS:
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return x ^ (x >> np.uint64(LAST_SHIFT))


def unfinalize(x: Hashes) -> Hashes:
    x = _unshift(x, LAST_SHIFT)
    for shift, multiplier in reversed(ROUNDS):
        x = _unshift(x * np.uint64(pow(multiplier, -1, 1 << 64)), shift)
    return x


def _unshift(x: Hashes, shift: int) -> Hashes:
    """Undoes x ^ x >> shift, for a shift of at least a third of the word."""
    return np.asarray(x ^ (x >> np.uint64(shift)) ^ (x >> np.uint64(2 * shift)))


def salts(indices: NDArray[Any]) -> Hashes:
    """What `mix` adds to the word at each index."""
    return (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(GAMMA)


def mix(words: NDArray[Any], indices: NDArray[Any]) -> Hashes:
    """Each word mixed with its index. Sums of these are the same in any order."""
    return finalize(words.astype(np.uint64) + salts(indices))


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
