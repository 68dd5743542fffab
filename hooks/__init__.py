"""The only code that knows an engine: the vLLM plugin and the layer families."""

from .custom import add_checkpoint

__all__ = ["add_checkpoint"]
