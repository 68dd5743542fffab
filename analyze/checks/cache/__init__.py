"""The cache ledger's events as findings, and its counts as coverage."""

from .check import Cache

__all__ = ["Cache"]
