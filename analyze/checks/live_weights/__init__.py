"""The weights that each rank served with: finite, alike where they should be, and changed only by updates."""

from .check import LiveWeightsCheck

__all__ = ["LiveWeightsCheck"]
