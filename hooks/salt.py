"""Keeps tapped and untapped compiled graphs apart. vLLM's compile cache knows nothing of hooks."""

import importlib.metadata
from pathlib import Path
from typing import Any

from ..tap.mixing import digest
from ..tap.record import Checkpoint


class _Salted:
    """Stands in for an `additional_config` that is not a dict."""

    def __init__(self, inner: Any, salt: str) -> None:
        self._inner, self._salt = inner, salt

    def compile_factors(self) -> dict[str, object]:
        return {"inner": self._inner.compile_factors(), "tapreport": self._salt}

    def compute_hash(self) -> str:
        return f"{self._inner.compute_hash()}-{self._salt}"

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)


def salt_compile_cache(config: Any, level: str, checkpoints: list[Checkpoint]) -> None:
    """Call it before the first forward pass. `light` adds nothing to a graph, and keeps the untapped key."""
    if level == "light":
        return
    # The same on every tensor-parallel rank, as vLLM gives each a folder under one key.
    traced = repr((importlib.metadata.version("tapreport"), [checkpoint.name for checkpoint in checkpoints]))
    salt, extra = f"{level}-{digest(traced.encode()):016x}", config.additional_config
    config.additional_config = {**extra, "tapreport": salt} if isinstance(extra, dict) else _Salted(extra, salt)
    if chosen := config.compilation_config.cache_dir:  # a folder that the user names takes the key's place
        config.compilation_config.cache_dir = str(Path(chosen) / f"tapreport-{salt}")
