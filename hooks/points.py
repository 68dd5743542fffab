"""What a layer family declares: its checkpoints, and how each one is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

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
    """How to read back, after the forward pass, what a step wrote to a layer's cache."""

    checkpoint: Checkpoint
    layer_name: str  # vLLM's key for the layer's slots
    read: Callable[[Tensor], Tensor]  # slots [rows] to [rows, width]; must be safe for any slot number


@dataclass
class Points:
    """Checkpoints in execution order, with the hooks that take them and what they leave out."""

    checkpoints: list[Checkpoint] = field(default_factory=list)
    installers: list[Callable[[Recorder], object]] = field(default_factory=list)
    cache_rows: list[CacheRow] = field(default_factory=list)
    before_forward: list[Callable[[], object]] = field(default_factory=list)
    uncovered: list[Uncovered] = field(default_factory=list)

    def extend(self, later: "Points") -> None:
        for name, items in vars(later).items():
            getattr(self, name).extend(items)
