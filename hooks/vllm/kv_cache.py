"""Shows vLLM's cache groups to the recorder."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tapreport.hooks.common.points import CacheRow, HookPlan, IndexerCacheRow, RecurrentState
from tapreport.tap.format.records import Uncovered
from tapreport.tap.messages.block_tables import CacheGroupSpec
from tapreport.tap.recorder import CacheGroup, Recorder

from .kv_cache_groups import Group, cache_groups

_CACHE = operator.attrgetter("kv_cache")
_ORDERED_CONNECTORS = ("ExampleConnector", "OffloadingConnector")  # their loads wait for the compute stream


class KVCaches:
    def __init__(self, runner: Any, recorder: Recorder, points: HookPlan) -> None:
        self._runner, self._recorder = runner, recorder
        self._layers: list[CacheRow | RecurrentState] = [*points.cache_rows, *points.states]
        self._indexer_rows = points.indexer_rows
        self._modules = [layer.module for layer in (*self._layers, *self._indexer_rows)]
        self._bound: list[Any] | None = None
        # For each group with slots, a layer that names them. An indexer's are in its attention metadata.
        self._slot_layers: dict[int, str] = {}
        self._indexer_layers: dict[int, str] = {}
        self.has_recurrent_states = False
        self.uncovered: list[Uncovered] = []

    def bind(self) -> None:
        """vLLM gives the layers new views when the cache grows."""
        names = {id(module): name for name, module in self._runner.compilation_config.static_forward_context.items()}
        groups = cache_groups(self._runner)
        caches, self.uncovered, self._slot_layers = {}, [], {}
        transfer = self._runner.vllm_config.kv_transfer_config
        for number, group in enumerate(groups):
            if group.layer_names and group.has_slots:
                self._slot_layers[number] = group.layer_names[0]
            members = [layer for layer in self._layers if names.get(id(layer.module), "") in group.layer_names]
            if views := _views(members):
                spec = group.spec and _fit(group.spec, next(iter(views.values())))
                caches[number] = CacheGroup(views, spec, unordered_loads=_has_unordered_loads(transfer))
            if not group.spec:
                self.uncovered += [Uncovered(f"the ledger of {name}", group.why_not) for name in views]
        self.has_recurrent_states = any(cache.spec and cache.spec.recurrent for cache in caches.values())
        caches |= self._indexer_groups(groups, names)
        self._recorder.bind_caches(caches, loads_blocks=transfer is not None, shared_pool=True)
        self._bound = list(map(_CACHE, self._modules))

    def unbind(self, *args: Any, **kwargs: Any) -> None:
        self._recorder.unbind_caches()
        self._bound = None

    @property
    def is_bound(self) -> bool:
        return self._bound is not None

    def unbind_if_moved(self) -> None:
        if self._bound is not None and not all(map(operator.is_, self._bound, map(_CACHE, self._modules))):
            self.unbind()

    def record_writes(self, slots_by_layer: dict[str, Tensor], attn_metadata: dict[str, Any]) -> None:
        slots = {group: slots_by_layer[name] for group, name in self._slot_layers.items()}
        for group, name in self._indexer_layers.items():
            slots[group] = attn_metadata[name].slot_mapping
        self._recorder.record_cache_writes(slots)

    def _indexer_groups(self, groups: list[Group], names: dict[int, str]) -> dict[int, CacheGroup]:
        """Indexer caches of one kind in one of vLLM's groups share their slots. They are numbered after vLLM's."""
        numbers = {name: number for number, group in enumerate(groups) for name in group.layer_names}
        alike: dict[tuple[int, type], list[IndexerCacheRow]] = {}
        for row in self._indexer_rows:
            alike.setdefault((numbers[names[id(row.module)]], type(row.module)), []).append(row)
        numbered = dict(enumerate(alike.values(), len(groups)))
        self._indexer_layers = {number: names[id(rows[0].module)] for number, rows in numbered.items()}
        return {number: CacheGroup(_views(rows), None, rows[0].written) for number, rows in numbered.items()}


def _has_unordered_loads(transfer: Any) -> bool:
    """vLLM keeps such a load only from the blocks of requests whose step is still running."""
    if transfer is None:
        return False
    return bool(transfer.kv_connector_module_path) or transfer.kv_connector not in _ORDERED_CONNECTORS


def _views(layers: Sequence[CacheRow | RecurrentState]) -> dict[str, Tensor]:
    return {layer.checkpoint.name: layer.view(layer.module.kv_cache) for layer in layers}


def _fit(spec: CacheGroupSpec, view: Tensor) -> CacheGroupSpec:
    """The views know how many blocks there are now, which the configuration may not."""
    return replace(spec, num_blocks=len(view) if spec.recurrent else len(view) * view.shape[1] // spec.block_size)
