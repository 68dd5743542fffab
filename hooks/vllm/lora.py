"""Shows vLLM's LoRA adapters to the recorder: their weights as they load, and each token's slot."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tapreport.hooks.common.patch import watch
from tapreport.tap.recorder import Recorder

from .requests import adapter_label


class LoraTap:
    def __init__(self, runner: Any, recorder: Recorder) -> None:
        self._recorder, self._manager = recorder, runner.lora_manager._adapter_manager
        manager, self._label = self._manager, ""
        wrappers = manager.punica_wrapper_mapping
        self._punica = wrappers[manager.mm_mapping.language_model[0] if manager.supports_mm else next(iter(wrappers))]
        self._early: dict[int, str] | None = {}  # adapters that were loaded before recording began
        watch(runner.lora_manager, "_load_adapter", before=self._remember_label)
        watch(manager, "_add_adapter", after=self._added)
        self._send = recorder.guarded("an adapter's hash", self._send_weights, in_step=False)

    def before_step(self) -> None:
        early, self._early = self._early, None
        for adapter_id, label in (early or {}).items():
            if label and (adapter := self._manager.list_adapters().get(adapter_id)):
                self._send(adapter, label)

    def record_slots(self) -> None:
        """The GPU's kernels read a copy of the mapping."""
        slots = self._punica.token_lora_indices
        if meta := getattr(self._punica, "token_mapping_meta", None):
            slots = meta.token_lora_mapping[: len(slots)]
        self._recorder.record_adapter_slots(slots, self._manager.lora_index_to_id)

    def _remember_label(self, lora_request: Any) -> None:
        self._label = adapter_label(lora_request)

    def _added(self, _: None, lora: Any) -> None:
        """By now its scaling is in its weights. An adapter for warm-up has no label."""
        label, self._label = self._label, ""
        if self._early is not None:
            self._early[lora.id] = label
        elif label:
            self._send(lora, label)

    def _send_weights(self, lora: Any, label: str) -> None:
        weights = {name: tensor for path, layer in lora.loras.items() for name, tensor in _tensors(path, layer)}
        self._recorder.load_adapter(lora.id, label, weights)


def _tensors(path: str, layer: Any) -> Iterator[tuple[str, Tensor]]:
    """A layer that packs several projections has a list of each matrix, with None for those that it leaves alone."""
    for side in ("lora_a", "lora_b"):
        parts = getattr(layer, side)
        for number, tensor in enumerate(parts if isinstance(parts, list) else [parts]):
            if tensor is not None:
                yield f"{path}.{side}.{number}", tensor
