"""The checks on a tap in our own format. To add one, write a `Check` and list it here."""

from typing import Any

from ...tap.record import Header, Step
from ..pieces import Piece
from .base import Check
from .blind_spots import BlindSpots
from .cache import Cache
from .counters import Counters
from .fed import Fed
from .frozen import Frozen
from .nonfinite import NonFinite
from .pairs import Pairs
from .positions import Positions
from .ranks import Ranks
from .sampler import Sampler
from .tokens import Tokens
from .weights import LiveWeights

CHECKS: list[type[Check[Step]]] = [
    Pairs,
    Counters,
    Positions,
    Fed,
    Cache,
    NonFinite,
    Frozen,
    Sampler,
    Ranks,
    LiveWeights,
    BlindSpots,
    Tokens,
]


def decode(fields: dict[str, Any], piece: Piece) -> Step:
    assert isinstance(piece.header, Header)
    return Step.from_json(fields, len(piece.header.checkpoints))
