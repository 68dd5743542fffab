"""Taps of the glm53 recorder. They hold hashes only, and that recorder has judged twins and caches itself."""

from ..checks.base import Check
from .events import Events
from .heat import Heat
from .pairs import Pairs
from .ranks import Ranks
from .record import Glm53Step, decode
from .skim import skim_line
from .tokens import Tokens

CHECKS: list[type[Check[Glm53Step]]] = [Pairs, Events, Ranks, Tokens, Heat]

__all__ = ["CHECKS", "decode", "skim_line"]
