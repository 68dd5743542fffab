"""Keeps the tap from reading a KV cache that may be unmapped.

In a step, the engine reads the cache too. Between steps, the cache is known to be there only until something else is
asked of the worker or of an allocator: a sleep, a weight update that borrows the memory, or an extension's method. So
every such call, whatever its name, ends the tap's reads until the next step.
"""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tapreport.hooks.common.patch import watch, wrap
from tapreport.tap.format.records import LOST_AUDIT
from tapreport.tap.recorder import Recorder

from .kv_cache import KVCaches

_STEPS = ("execute_model", "sample_tokens", "execute_dummy_batch")
# The other calls that a server makes all the time.
_HARMLESS = (
    "annotate_profile",
    "take_draft_token_ids",
    "next_kv_transfer_poll_time",
    "poll_kv_transfers",
    "check_health",
)


class MemoryGuard:
    def __init__(self, worker: Any, recorder: Recorder, caches: KVCaches) -> None:
        self._runner = runner = worker.model_runner
        self._pause = recorder.guarded(LOST_AUDIT, recorder.pause_cache_reads, in_step=False)
        self._thread: int | None = None  # of the last step
        self._in_step = False
        for method in _STEPS:
            if hasattr(type(worker), method):
                wrap(worker, method, self._step)
        self._watch_calls(worker)
        # Trainers also call the sleep mode's allocator directly. If it is used, it holds the weights by now.
        if cumem := sys.modules.get("vllm.device_allocator.cumem"):
            self._watch_calls(cumem.CuMemAllocator.instance)
        watch(runner, "capture_model", before=lambda *args, **kwargs: self._before_call())  # no wait in a capture
        # The tap's views would keep an old cache allocated beside the new one.
        watch(runner, "initialize_kv_cache", before=caches.unbind, after=self._watch_extensible_cache)

    def _watch_extensible_cache(self, *args: Any, **kwargs: Any) -> None:
        self._watch_calls(getattr(self._runner, "extensible_kv_cache", None))

    def _watch_calls(self, owner: Any) -> None:
        guard = weakref.ref(self)  # an allocator outlives its engines

        def before(*args: Any, **kwargs: Any) -> None:
            if alive := guard():
                alive._before_call()

        for name in dir(type(owner)):
            is_method = inspect.isfunction(inspect.getattr_static(type(owner), name))
            if is_method and not name.startswith("_") and name not in (*_STEPS, *_HARMLESS):
                watch(owner, name, before=before)

    def _step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._in_step, self._thread = self._in_step, True, threading.get_ident()
        try:
            return method(*args, **kwargs)
        finally:
            self._in_step = outer

    def _before_call(self) -> None:
        """Another thread has another stream, and a step may be running beside it."""
        if threading.get_ident() != self._thread:
            self._pause(audit=False)
        elif not self._in_step:
            self._pause()
