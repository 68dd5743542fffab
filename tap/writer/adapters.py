"""Knows each LoRA adapter by its weights, and checks that each token got its own request's."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import AdapterSlots, NewRequest, Step
from tapreport.tap.messages.protocol import AdapterMessage
from tapreport.tap.messages.ring import Bytes
from tapreport.tap.messages.step import StepMessage

_MOST_ADAPTERS = 1 << 14  # the latest that were loaded


class _Adapter(NamedTuple):
    label: str  # name:path
    hash: str


class Adapters:
    def __init__(self) -> None:
        self._loaded: dict[int, _Adapter] = {}
        self._wanted: dict[str, tuple[int, str]] = {}  # by live request: its adapter's id and label

    def load(self, message: AdapterMessage) -> str:
        """Returns the hash."""
        hasher = hashlib.blake2b(digest_size=8)
        for name, data in sorted(message.weights.items()):
            hasher.update(name.encode())
            hasher.update(data.data)
        self._loaded.pop(message.adapter_id, None)
        self._loaded[message.adapter_id] = _Adapter(message.adapter, hasher.hexdigest())
        if len(self._loaded) > _MOST_ADAPTERS:
            del self._loaded[next(iter(self._loaded))]
        return hasher.hexdigest()

    def identify(self, request: NewRequest) -> NewRequest:
        """Adds the hash of the weights that its adapter has now."""
        known = None if request.adapter_id is None else self._loaded.get(request.adapter_id)
        return replace(request, adapter_hash=known.hash) if known else request

    def on_step(self, step: Step, message: StepMessage, data: Bytes) -> AdapterSlots | None:
        for req in step.finished:
            self._wanted.pop(req, None)
        self._wanted.update((r.req, (r.adapter_id, r.adapter or "")) for r in step.admitted if r.adapter_id is not None)
        if message.tensors.adapter_slots is None:
            return None
        staged, ids = message.tensors.adapter_slots
        slots = staged.array(data)[: len(step.tokens)]
        loaded = [None if each is None else self._loaded.get(each) for each in ids]
        labels = {slot: each.label for slot, each in enumerate(loaded) if each}
        expected = np.array([self._slot_of(req, ids, labels) for req in step.reqs])[step.token_to_req]
        wrong, events = np.flatnonzero(slots != expected), []
        for token in wrong[np.unique(step.token_to_req[wrong], return_index=True)[1]].tolist():
            req, slot = step.req_of(token), int(slots[token])
            detail = {"slot": slot, "wanted": self._wanted.get(req, (0, None))[1], "got": labels.get(slot)}
            events.append(Event("wrong_adapter", req, int(step.positions[token]), step.step, detail=detail))
        return AdapterSlots(slots.tolist(), [each.hash if each else None for each in loaded], events)

    def _slot_of(self, req: str, ids: list[int | None], labels: dict[int, str]) -> int:
        """-1 for a request with no adapter, and -2 for one whose adapter is in no slot."""
        if req not in self._wanted:
            return -1
        adapter_id, label = self._wanted[req]
        if adapter_id not in ids:
            return -2
        slot = ids.index(adapter_id)
        # The id may be another adapter's too. A reload may change the path, and an alias the name, but not both.
        own, other = (each.partition(":")[::2] for each in (label, labels.get(slot, label)))
        return slot if own[0] == other[0] or own[1] == other[1] else -2
