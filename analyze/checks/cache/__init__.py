"""The cache ledger's events as findings, and its counts as coverage."""

from .check import CacheCheck

__all__ = ["CacheCheck"]
