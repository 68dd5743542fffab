"""What a layer family declares: its checkpoints, and how each one is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tapreport.tap.format.records import LOCAL, REPLICATED, SHARDED, Checkpoint, Uncovered
from tapreport.tap.recorder import Recorder
from tapreport.tap.settings import Level


@dataclass(frozen=True)
class LayerContext:
    """A module of one decoder layer, such as an attention op, a recurrent mixer or the layer itself."""

    module: Any
    layer: int
    level: Level
    tp_rank: int
    tp_size: int
    compiled: bool  # whether the engine traces the model

    @property
    def may_be_traced(self) -> bool:
        """Whether a hook may sit where a compiler would see it. Below `deep`, that could change the logits."""
        return self.level == "deep" or not self.compiled

    def replicated(self, part: str, **declared: Any) -> Checkpoint:
        return Checkpoint(f"L{self.layer}.{part}", self.layer, **declared)

    def local(self, part: str) -> Checkpoint:
        """For a row whose shards do not join, such as a rank's pieces of several projections, side by side."""
        return self.replicated(part, layout=LOCAL if self.tp_size > 1 else REPLICATED)

    def by_head(self, part: str, total: int, local: int | None = None) -> Checkpoint:
        """With more ranks than heads, neighbouring ranks hold the same head. `local` is how many this rank has."""
        ranks = shards = self.tp_size
        if total == 1:
            shards = 1
        elif local is not None and local < total and ranks % (total // local) == 0:
            shards = total // local
        layout = SHARDED if shards > 1 else REPLICATED
        return self.replicated(part, layout=layout, shard=self.tp_rank * shards // ranks, shards=shards, heads=total)

    def lacks(self, part: str, why: str) -> "HookPlan":
        """Says that a part is not recorded, in a layer that has other checkpoints."""
        return HookPlan(uncovered=[Uncovered(f"L{self.layer}.{part}", why)])

    def unread(self, part: str, why: str) -> "HookPlan":
        """The same for its cache, without which rounding may grow unseen through the whole layer."""
        return HookPlan(uncovered=[Uncovered(f"L{self.layer}.{part}", why, self.layer)])


@dataclass(frozen=True)
class CacheRow:
    """Where a layer's cache keeps each token's row, which is read back after the forward pass."""

    checkpoint: Checkpoint
    module: Any  # it has a `kv_cache`, and its cache group's slots number the rows
    view: Callable[[Any], Tensor]  # `kv_cache` to a view, not a copy: [blocks, block_size, outer, inner]


@dataclass(frozen=True)
class IndexerCacheRow(CacheRow):
    """A row in a cache with slots of its own, which its attention metadata has. The ledger does not track it."""

    # Those slots, one for each token, with -1 wherever the row does not hold what that token wrote.
    written: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class RecurrentState:
    """Where a recurrent layer keeps a request's state."""

    checkpoint: Checkpoint
    module: Any
    # [blocks, 1, outer, inner] if each draft's state has a block, or [blocks, 1 + drafts, ...] if they share one.
    view: Callable[[Any], Tensor]


@dataclass
class HookPlan:
    """Checkpoints in execution order, with the hooks that take them and what they leave out."""

    checkpoints: list[Checkpoint] = field(default_factory=list)
    installers: list[Callable[[Recorder], object]] = field(default_factory=list)
    cache_rows: list[CacheRow] = field(default_factory=list)
    indexer_rows: list[IndexerCacheRow] = field(default_factory=list)
    states: list[RecurrentState] = field(default_factory=list)
    before_forward: list[Callable[[], object]] = field(default_factory=list)
    # These get the engine's attention metadata, and run in every step, also when a graph is replayed.
    after_forward: list[Callable[[Recorder, Any], object]] = field(default_factory=list)
    uncovered: list[Uncovered] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # for the server's log and the header
    claimed: list[Any] = field(default_factory=list)  # other modules with a cache that these points account for

    @classmethod
    def of(cls, *parts: "HookPlan") -> "HookPlan":
        joined = cls()
        for part in parts:
            joined.extend(part)
        return joined

    def extend(self, later: "HookPlan") -> None:
        for name, items in vars(later).items():
            getattr(self, name).extend(items)
