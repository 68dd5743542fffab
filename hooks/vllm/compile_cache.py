"""Keeps tapped and untapped compiled graphs apart. vLLM's compile cache knows nothing of hooks."""

import importlib.metadata
from pathlib import Path
from typing import Any

from tapreport.tap.format.hashing import digest
from tapreport.tap.format.records import Checkpoint


class _TaggedConfig:
    """Stands in for an `additional_config` that is not a dict."""

    def __init__(self, inner: Any, tag: str) -> None:
        self._inner, self._tag = inner, tag

    def compile_factors(self) -> dict[str, object]:
        return {"inner": self._inner.compile_factors(), "tapreport": self._tag}

    def compute_hash(self) -> str:
        return f"{self._inner.compute_hash()}-{self._tag}"

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)


def separate_compile_cache(config: Any, level: str, checkpoints: list[Checkpoint]) -> None:
    """Call it before the first forward pass. `light` adds nothing to a graph, and keeps the untapped key."""
    if level == "light":
        return
    # The same on every tensor-parallel rank, as vLLM gives each a folder under one key.
    traced = repr((importlib.metadata.version("tapreport"), [checkpoint.name for checkpoint in checkpoints]))
    tag, extra = f"{level}-{digest(traced.encode()):016x}", config.additional_config
    config.additional_config = {**extra, "tapreport": tag} if isinstance(extra, dict) else _TaggedConfig(extra, tag)
    if chosen := config.compilation_config.cache_dir:  # a folder that the user names takes the key's place
        config.compilation_config.cache_dir = str(Path(chosen) / f"tapreport-{tag}")
