"""Engine adapters: the only code that knows an engine."""

from .common.custom import add_checkpoint

__all__ = ["add_checkpoint"]
