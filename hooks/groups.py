"""How each of vLLM's cache groups hands out its blocks. The ledger keeps books only where that is known."""

from dataclasses import dataclass
from typing import Any

from ..tap.ledger.tables import Policy
from . import versions


@dataclass(frozen=True)
class Group:
    layer_names: list[str]
    has_slots: bool
    policy: Policy | None
    why_not: str = ""


def cache_groups(runner: Any) -> list[Group]:
    return [_describe(runner, number, group) for number, group in enumerate(versions.kv_cache_groups(runner))]


def _describe(runner: Any, number: int, group: Any) -> Group:
    manager, page, config = group.manager_cls.__name__, group.block_size, runner.cache_config
    columns = runner.block_tables.input_block_tables[number].shape[1]
    policy = None
    if manager in ("FullAttentionManager", "SlidingWindowManager") and not group.prefix_replay_tokens:
        policy = Policy(page, 0, columns, reach=group.sliding_window_reach)
    elif manager == "MambaManager" and not (config.use_replayssm or config.use_kda_recoverssm):
        policy = Policy(page, 0, columns, recurrent=True, moves=config.enable_prefix_caching)
    why = f"it is not known how {manager} reuses its blocks as it is set up here"
    # vLLM computes slots for recurrent groups too, but no state lies at them.
    return Group(group.layer_names, group.uses_slot_mapping and manager != "MambaManager", policy, why)
