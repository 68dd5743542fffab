"""What a layer family declares: its checkpoints, and how each one is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..tap.capture import Capture
from ..tap.record import Checkpoint, Uncovered
from ..tap.recorder import Recorder
from ..tap.settings import Level


@dataclass(frozen=True)
class Site:
    """A module that holds a cache: an attention layer, a recurrent mixer or the like."""

    module: Any
    layer: int
    level: Level
    config: Any  # vLLM's
    tp_rank: int


@dataclass(frozen=True)
class CacheRow:
    """Where a layer's cache keeps each token's row, which is read back after the forward pass."""

    checkpoint: Checkpoint
    module: Any  # it has a `kv_cache`, and its cache group's slots number the rows
    view: Callable[[Any], Tensor]  # `kv_cache` to a view, not a copy: [blocks, page, outer, inner]


@dataclass(frozen=True)
class State:
    """Where a recurrent layer keeps a request's state."""

    checkpoint: Checkpoint
    module: Any
    # [blocks, 1, outer, inner] if each draft's state has a block, or [blocks, 1 + drafts, ...] if they share one.
    view: Callable[[Any], Tensor]


@dataclass
class Points:
    """Checkpoints in execution order, with the hooks that take them and what they leave out."""

    checkpoints: list[Checkpoint] = field(default_factory=list)
    installers: list[Callable[[Recorder], object]] = field(default_factory=list)
    cache_rows: list[CacheRow] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    before_forward: list[Callable[[], object]] = field(default_factory=list)
    # These get vLLM's `execute_model_state`, and run in every step, also when a graph is replayed.
    after_forward: list[Callable[[Capture, Any], object]] = field(default_factory=list)
    uncovered: list[Uncovered] = field(default_factory=list)

    def extend(self, later: "Points") -> None:
        for name, items in vars(later).items():
            getattr(self, name).extend(items)
