"""How each of vLLM's cache groups allocates its blocks. The ledger tracks a group only where that is known."""

from dataclasses import dataclass
from typing import Any

from tapreport.tap.messages.block_tables import CacheGroupSpec

from . import compat


@dataclass(frozen=True)
class Group:
    layer_names: list[str]
    has_slots: bool
    spec: CacheGroupSpec | None
    why_not: str = ""


def cache_groups(runner: Any) -> list[Group]:
    return [_describe(runner, number, group) for number, group in enumerate(compat.kv_cache_groups(runner))]


def _describe(runner: Any, number: int, group: Any) -> Group:
    manager, block_size, config = group.manager_cls.__name__, group.block_size, runner.cache_config
    columns = runner.block_tables.input_block_tables[number].shape[1]
    spec = None
    if manager in ("FullAttentionManager", "SlidingWindowManager") and not group.prefix_replay_tokens:
        spec = CacheGroupSpec(block_size, 0, columns, sliding_window_reach=group.sliding_window_reach)
    elif manager == "MambaManager" and not (config.use_replayssm or config.use_kda_recoverssm):
        spec = CacheGroupSpec(block_size, 0, columns, recurrent=True, moves=config.enable_prefix_caching)
    why = f"it is not known how {manager} reuses its blocks as it is set up here"
    # vLLM computes slots for recurrent groups too, but no state lies at them.
    return Group(group.layer_names, group.uses_slot_mapping and manager != "MambaManager", spec, why)
