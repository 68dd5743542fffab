"""What a checkpoint holds. The header declares it, so that the analyzer reads no meaning into names.

The tables here supply it from the name where nothing is declared: for the usual names, and for older taps.
"""

import re
from functools import lru_cache
from typing import NamedTuple

# Roles. They are plain strings, so that a tap with a role from a later release still opens.
EMBED = "embed"
BLOCK_IN = "block_in"  # the input of a mixer or of an MLP
KV = "kv"  # a token's row in a KV cache
SCALE = "scale"  # the scales of the cache row before it, which are so coarse that they often repeat
CONV = "conv"  # a recurrent layer's window of past inputs
STATE = "state"  # a recurrent state
HEADS = "heads"  # attention's output, before it is projected
ROUTE = "route"  # the experts that a router chose
BLOCK_OUT = "block_out"
RESIDUAL = "residual"
FINAL = "final"  # the last norm's output
LOGITS = "logits"
ADDRESSES = "addresses"  # places in a cache, which differ between any two requests
OTHER = "other"

# The block that a checkpoint belongs to, where that matters: these make discrete choices, or follow from them.
INDEXER = "indexer"
MLP = "mlp"
MOE = "moe"

_ROLES = {
    r"^embed$": EMBED,
    r"\.(attn|mlp)\.in$": BLOCK_IN,
    r"\.kv$": KV,
    r"\.kv\.scale$": SCALE,
    r"\.conv$": CONV,
    r"\.state$": STATE,
    r"\.attn\.heads$": HEADS,
    r"\.moe(\.route)?$": ROUTE,
    r"\.(attn|mlp)\.out$": BLOCK_OUT,
    r"\.resid$": RESIDUAL,
    r"^final$": FINAL,
    r"^logits$": LOGITS,
    r"\.kvidx": ADDRESSES,
}
_BLOCKS = {r"\.idx\.": INDEXER, r"\.moe\.": MOE, r"^L\d+\.mlp": MLP}
_ROTARY = (".attn.q", ".attn.k", ".kv")
_RESCALED = (".idx.q", ".idx.weights", ".idx.kv")


class Meaning(NamedTuple):
    role: str
    block: str | None
    rotary: bool
    rescaled: bool


@lru_cache(1 << 14)
def meaning_of(name: str) -> Meaning:
    role = next((role for pattern, role in _ROLES.items() if re.search(pattern, name)), OTHER)
    block = next((block for pattern, block in _BLOCKS.items() if re.search(pattern, name)), None)
    return Meaning(role, block, name.endswith(_ROTARY), name.endswith(_RESCALED))


@lru_cache(1 << 14)
def layer_in_name(name: str | None) -> int | None:
    """For checkpoints that come with no header to declare their layer."""
    match = re.search(r"(?:^L|layers\.)(\d{1,9})\b", name or "")
    return int(match[1]) if match else None
