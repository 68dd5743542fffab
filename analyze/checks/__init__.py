"""The checks on a tap in our own format. To add one, write a `Check` and list it here."""

from typing import Any

from ...tap.record import Header, Step
from ..pieces import Piece
from .base import Check
from .blind_spots import BlindSpots
from .cache import Cache
from .counters import Counters
from .nonfinite import NonFinite
from .pairs import Pairs
from .ranks import Ranks
from .sampler import Sampler
from .tokens import Tokens

CHECKS: list[type[Check[Step]]] = [Pairs, Counters, Cache, NonFinite, Sampler, Ranks, BlindSpots, Tokens]


def decode(fields: dict[str, Any], piece: Piece) -> Step:
    assert isinstance(piece.header, Header)
    return Step.from_json(fields, len(piece.header.checkpoints))
