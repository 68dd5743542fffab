"""A recording of a transformers model: one step for each forward pass."""

import importlib
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from tapreport.hooks.common.decoder_layer import first_activation
from tapreport.hooks.common.patch import wrap
from tapreport.tap.format.records import LOST_STEP
from tapreport.tap.format.types import Ints
from tapreport.tap.recorder import Limits, Recorder, prepare_folder
from tapreport.tap.settings import Level, Settings

from .anatomy import Anatomy
from .device import current, device_of
from .header import describe
from .points import FINAL, ModelHooks
from .spans import Call, Choice, TokenSpan
from .step import Pass

_log = logging.getLogger("tapreport")


@contextmanager
def record(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    level: Level = "deep",
    dumps: bool = False,
    max_rows: int = 8192,
    temperature: float | None = None,
) -> Iterator[None]:
    """Records every forward pass of a transformers decoder into the tap `folder`, for `tapreport diff`.

    Outputs and gradients are unchanged. `dumps` also keeps the full vectors. A pass with more than
    `max_rows` tokens is recorded up to there. `temperature` is what the caller divides the logits by before it takes
    logprobs. Raises ValueError for a bad argument, and nothing later.
    """
    if level not in get_args(Level):
        raise ValueError(f"level={level!r} is not valid: use 'light', 'ops' or 'deep'")
    if max_rows < 1:
        raise ValueError(f"max_rows={max_rows} is not valid: use a number above 0")
    if temperature is not None and not temperature > 0:
        raise ValueError(f"temperature={temperature} is not valid: use a number above 0")
    with ExitStack() as undo:
        Session(model, Path(folder), level, max_rows, undo, dumps).temperature = temperature and float(temperature)
        yield


class Session:
    """Records until `undo` closes."""

    def __init__(
        self, model: nn.Module, folder: Path, level: Level, max_rows: int, undo: ExitStack, dumps: bool = False
    ) -> None:
        self._anatomy, self._max_rows, self._dumps = Anatomy.of(model), max_rows, dumps
        self._settings = Settings(level, prepare_folder(folder), rows=None, vectors="off")
        self._device = device_of(self._anatomy.stack)
        self._points = ModelHooks(self._anatomy, level, self._take, undo)
        self._rotary = {each.name for each in self._points.checkpoints if each.rotary}
        self._recorder: Recorder | None = None
        self._pass: Pass | None = None
        self._call: Call | None = None
        self._inside = False
        self._passes = 0
        self._live: list[str] = []  # the last pass's requests, whether or not it was recorded to its end
        self._cached: WeakKeyDictionary[Any, Ints] = WeakKeyDictionary()  # the tokens in each cache
        self.choice: Choice | None = None  # None: every row
        self.temperature: float | None = None
        undo.callback(wrap(self._anatomy.stack, "forward", self._stack))
        for entry in self._anatomy.entries:  # PEFT calls `forward` itself, past any hook
            undo.callback(wrap(entry, "forward", self._forward))
        undo.callback(wrap(importlib.import_module("transformers").Cache, "reorder_cache", self._follow_beams))
        undo.callback(lambda: self._armed().close())

    def _armed(self) -> Recorder:
        """Not before the first pass, whose autocast belongs in the header."""
        if self._recorder is None:
            header = describe(self._anatomy, self._points, self._settings, self._device)
            limits = Limits(self._max_rows, self._max_rows)
            with current(self._device):
                self._recorder = Recorder(self._settings, header, limits, self._device, _log, may_wait=True)
                wrap(self._recorder, "close", self._on_its_device)  # before `arm`, which has it called at exit
                self._recorder.arm(header)
        return self._recorder

    def _on_its_device(self, action: Callable[[], object]) -> None:
        with current(self._device), torch.autocast(self._device.type, enabled=False):
            action()

    def _guarded(self, lost: str, action: Callable[[], object], in_step: bool = True) -> None:
        self._on_its_device(self._armed().guarded(lost, action, in_step=in_step))

    def _forward(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        self._inside = True
        try:
            self._guarded(LOST_STEP, lambda: self._begin(_by_name(forward, args, kwargs)), in_step=False)
            output = forward(*args, **kwargs)
            self._guarded(LOST_STEP, lambda: self._finish(output))
            self._armed().drain()  # nobody waits for tokens here, so no step need be dropped
            return output
        except BaseException as error:
            self._armed().record_error(LOST_STEP, error)
            raise
        finally:
            self._inside, self._pass, self._call = False, None, None

    def _stack(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._take(FINAL.name, lambda: first_activation(output))
        return output

    def _begin(self, arguments: dict[str, Any]) -> None:
        recorder, cache = self._armed(), arguments.get("past_key_values")
        recorder.finish_requests(self._live)
        self._live.clear()
        recorder.begin_step()
        self._passes += 1
        past = 0 if cache is None else int(cache.get_seq_length())
        self._call = call = Call.of(arguments, past, self._cached.get(cache) if past else None)
        spans = [replace(span, dumped=self._dumps) for span in call.spans()]
        spans = self.choice.spans(spans[0]) if self.choice else self._within_limit(spans)
        self._points.begin(call.shape[1], cache)
        self._pass = Pass(recorder, self._passes, call, spans, self._device, self._rotary, self._live, self.temperature)

    def _within_limit(self, spans: list[TokenSpan]) -> list[TokenSpan]:
        kept, room = [], self._max_rows
        for span in spans:
            if room > 0:
                kept.append(span.cut(0, min(room, len(span.columns))))
            room -= len(span.columns)
        if room < 0:
            self._armed().record_error("the last rows of a pass", f"it has more tokens than max_rows={self._max_rows}")
        return kept

    def _take(self, name: str, make: Callable[[], Tensor | None]) -> None:
        def take() -> None:
            if self._pass and (tensor := make()) is not None:
                self._pass.take(name, tensor)

        if self._pass:  # not when gradient checkpointing runs a layer again
            self._guarded("a checkpoint", take)

    def _finish(self, output: Any) -> None:
        assert self._pass and self._call
        self._pass.finish(getattr(output, "logits", None))
        if (cache := getattr(output, "past_key_values", None)) is not None:
            self._cached[cache] = self._call.ids

    def _follow_beams(self, reorder: Any, cache: Any, beam_idx: Tensor) -> Any:
        if cache in self._cached:
            self._cached[cache] = self._cached[cache][beam_idx.cpu().numpy()]
        return reorder(cache, beam_idx)


def _by_name(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
