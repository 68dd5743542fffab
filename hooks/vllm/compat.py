"""Every difference between the supported versions of vLLM. The other hooks are written for the latest.

Each is told by what the engine has and not by its version number, so that builds in between work too.
"""

from dataclasses import dataclass
from typing import Any

from tapreport.hooks.common.patch import Watcher, watch


def watch_logits(runner: Any, after: Watcher) -> None:
    """Calls `after(logits, ...)` with a step's raw logits, before masks edit them."""
    if hasattr(runner.model_state, "compute_sample_logits"):
        watch(runner.model_state, "compute_sample_logits", after=after)
        return
    # 0.32 calls the model itself, which then goes on to compute prompt logprobs.
    pending: list[Watcher] = []

    def expect(*args: Any, **kwargs: Any) -> None:
        pending[:] = [after]

    watch(runner, "sample", before=expect, after=lambda *args, **kwargs: pending.clear())
    watch(runner.model, "compute_logits", after=lambda *args, **kwargs: pending and pending.pop()(*args, **kwargs))


@dataclass(frozen=True)
class _Group:
    layer_names: list[str]
    block_size: int
    manager_cls: type
    uses_slot_mapping: bool
    prefix_replay_tokens: int
    sliding_window_reach: int


def kv_cache_groups(runner: Any) -> list[Any]:
    """With the attributes of `_Group`, which 0.32 keeps in a group's spec."""
    groups = runner.kv_cache_config.kv_cache_groups
    return [group if hasattr(group, "manager_cls") else _from_spec(group) for group in groups]


def _from_spec(group: Any) -> _Group:
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    spec = getattr(group.kv_cache_spec, "first_spec", group.kv_cache_spec)  # if its layers differ in size
    manager = KVCacheSpecRegistry.get_manager_class(spec, group.role)
    slides = manager.__name__ == "SlidingWindowManager"
    reach = spec.sliding_window - 1 + getattr(spec, "extra_retained_tokens", 0) if slides else 0
    return _Group(group.layer_names, spec.block_size, manager, spec.uses_slot_mapping, spec.prefix_replay_tokens, reach)
