"""The cache ledger's events as findings, and its counts as coverage."""

from .check import CacheCheck
from .loads import LoadCheck

__all__ = ["CacheCheck", "LoadCheck"]
