"""Rows with the same token prefix are the same computation, so they agree up to rounding."""

from .check import TwinCheck

__all__ = ["TwinCheck"]
