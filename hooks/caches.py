"""Shows vLLM's cache groups, and what its scheduler does with their blocks, to the recorder's auditor."""

import operator
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..tap.kernels.sources import Table
from ..tap.ledger.auditor import Cache
from ..tap.ledger.tables import Holding, Policy
from ..tap.record import Uncovered
from ..tap.recorder import Recorder
from .groups import cache_groups
from .points import CacheRow, Points, State
from .side_caches import SideCaches

_CACHE = operator.attrgetter("kv_cache")


class Caches:
    def __init__(self, runner: Any, recorder: Recorder, points: Points) -> None:
        self._runner, self._recorder, self._auditor = runner, recorder, recorder.auditor
        self._layers: list[CacheRow | State] = [*points.cache_rows, *points.states]
        self._modules = [layer.module for layer in (*self._layers, *points.side_rows)]
        self._side = SideCaches(recorder.capture, points.side_rows)
        self._bound: list[Any] | None = None
        self._slot_layers: dict[int, str] = {}  # for each group with slots, a layer that names them
        self._block_tables: tuple[Tensor, ...] = ()
        self._has_drafted_states = False
        self.uncovered: list[Uncovered] = []

    def bind(self) -> list[Table]:
        """vLLM gives the layers new views when the cache grows or wakes up."""
        names = {id(module): name for name, module in self._runner.compilation_config.static_forward_context.items()}
        caches, self.uncovered, self._slot_layers = {}, [], {}
        for number, group in enumerate(cache_groups(self._runner)):
            if group.layer_names and group.has_slots:
                self._slot_layers[number] = group.layer_names[0]
            members = [layer for layer in self._layers if names.get(id(layer.module), "") in group.layer_names]
            views = {layer.checkpoint.name: layer.view(layer.module.kv_cache) for layer in members}
            if views:
                caches[number] = Cache(views, group.policy and _fit(group.policy, next(iter(views.values()))))
            if not group.policy:
                self.uncovered += [Uncovered(f"the ledger of {name}", group.why_not) for name in views]
        recurrent = any(cache.policy and cache.policy.recurrent for cache in caches.values())
        self._has_drafted_states = recurrent and self._runner.decode_query_len > 1
        tables = self._auditor.bind(caches, self._runner.vllm_config.kv_transfer_config is not None)
        self._bound = list(map(_CACHE, self._modules))
        return tables + self._side.bind(cache_groups(self._runner), names)

    def let_go(self, *args: Any, **kwargs: Any) -> None:
        self._auditor.let_go()
        self._side.let_go()
        self._bound = None

    def enter(self, ended: list[str], has_tokens: bool) -> None:
        """On entry to a step, which may zero and reuse the pages of requests that have ended."""
        if self._bound is not None and not all(map(operator.is_, self._bound, map(_CACHE, self._modules))):
            self.let_go()
        self._recorder.close_rows(ended)
        if self._bound is None and has_tokens:
            self.bind()

    def scheduled(self, _: None, output: Any) -> None:
        seats, running = self._runner.req_states.req_id_to_index, output.scheduled_cached_reqs
        for new in output.scheduled_new_reqs:
            blocks = [list(ids) for ids in new.block_ids]  # copies: an in-process scheduler may go on with these
            self._auditor.admit(Holding(seats[new.req_id], new.req_id, new.num_computed_tokens, blocks))
        for req, more in zip(running.req_ids, running.new_block_ids, strict=True):
            if more is not None:
                self._auditor.grow(req, [list(ids) for ids in more])
        self._auditor.copy(getattr(output, "kv_cache_block_copies", None) or ())

    def before_forward(
        self, batch: Any, graph_mode: Any, block_tables: tuple[Tensor, ...], *args: Any, **_: Any
    ) -> None:
        """By now, recurrent states have been moved to the blocks that the step will use."""
        self._block_tables = block_tables
        self._auditor.before_forward(self._recorder.batch, block_tables, batch.seq_lens)
        if self._has_drafted_states:
            accepted = self._runner.model_state.num_accepted_tokens_gpu
            self._recorder.capture.note_picked("accepted", accepted, batch.idx_mapping)

    def after_forward(self, slots_by_layer: dict[str, Tensor]) -> None:
        note = self._recorder.capture.note_index
        slots = {group: note(f"slots{group}", slots_by_layer[name]) for group, name in self._slot_layers.items()}
        self._auditor.after_forward(self._recorder.batch, self._block_tables, slots)
        self._side.after_forward(self._runner.execute_model_state)


def _fit(policy: Policy, view: Tensor) -> Policy:
    """The views know how many blocks there are now, which the configuration may not."""
    blocks = len(view) if policy.recurrent else len(view) * view.shape[1] // policy.page
    return replace(policy, blocks=blocks)
