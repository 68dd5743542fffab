"""The weights that each rank served with: finite, alike where they should be, and changed only by updates."""

from .check import LiveWeights
from .runs import WeightsDiff, diff_weights

__all__ = ["LiveWeights", "WeightsDiff", "diff_weights"]
