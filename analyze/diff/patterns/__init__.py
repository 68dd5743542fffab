"""Names what kind of wrong some rows are. Each pattern is a function of a `Case`, and says nothing unless it fits."""

from .arithmetic import nonfinite, offset, scaled, zeroed
from .case import Case, Others, Pattern, Side
from .positions import borrowed, confined, permuted, rotated, swapped_halves

__all__ = ["Case", "Others", "Pattern", "Side", "borrowed", "explain"]

# The narrowest first: swapped halves are permuted too, and a permutation keeps the norm.
_PATTERNS = (nonfinite, zeroed, scaled, confined, offset, swapped_halves, borrowed, permuted, rotated)


def explain(case: Case) -> Pattern | None:
    return next(filter(None, (pattern(case) for pattern in _PATTERNS)), None)
