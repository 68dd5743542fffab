"""The command line: one module for each command, and what they share."""

from .app import main

__all__ = ["main"]
