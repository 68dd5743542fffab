"""Records a transformers model with the recorder that vLLM gets, so that the two can be diffed."""

from .session import record

__all__ = ["record"]
