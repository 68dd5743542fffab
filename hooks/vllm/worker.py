"""The tap's life in one vLLM worker: installed when the model has loaded, armed when warm-up is over."""

import time
from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger

from tapreport.hooks.common import op
from tapreport.hooks.common.patch import watch
from tapreport.tap.recorder import (
    CannotPinError,
    Limits,
    NoKernelsError,
    Recorder,
    announce,
    prepare_folder,
    write_refusal,
)
from tapreport.tap.settings import Settings

from . import support
from .compile_cache import separate_compile_cache
from .header import engine_facts, identify
from .kv_cache import KVCaches
from .memory import MemoryGuard

_log = init_logger("vllm.tapreport")  # under vLLM's name, to share its handlers
_CHANGES_FUSION = "deep adds ops to the compiled graph, which can change fusion and with it rounding"


class WorkerTap:
    def __init__(self, worker: Any, settings: Settings) -> None:
        self._worker = worker
        self._settings = replace(settings, folder=prepare_folder(settings.folder))
        self._header = identify(worker, self._settings)
        self._recorder: Recorder | None = None
        self._caches: KVCaches | None = None
        self._refusal: str | None = "the worker loaded no model"
        self._started = False
        # Buffers are allocated before vLLM measures free memory and grows the KV cache to fill it, and outside the
        # memory pools that a sleep unmaps.
        watch(worker, "load_model", after=self._install)
        watch(worker, "compile_or_warm_up_model", before=self._warm_up, after=self._arm)
        watch(worker, "shutdown", before=self._close)

    def _install(self, *args: Any, **kwargs: Any) -> None:
        if self._recorder is not None:
            return
        try:
            self._refusal = support.refusal(self._worker.model_runner)
            if self._refusal is None:
                self._recorder = self._hook(self._worker.model_runner)
        except (NoKernelsError, CannotPinError) as error:
            self._refusal = str(error)
        except Exception as error:
            _log.exception("tapreport could not hook the model")
            self._refusal = self._unsupported(error)

    def _hook(self, runner: Any) -> Recorder:
        # Imported late: on an unsupported vLLM these imports may fail, and that is a refusal like any other.
        from .model import find_points
        from .runner_v2 import RunnerTap, output_points
        from .weights import watch_weights

        config, header = runner.vllm_config, self._header
        level = self._settings.level
        points = find_points(runner.model, config, level, header.coords.tp, first_stage=header.coords.pp == 0)
        points.extend(output_points(runner))
        warnings = [*filter(None, [support.version_warning()]), *points.warnings]
        if level == "deep" and config.compilation_config.mode:
            warnings.append(_CHANGES_FUSION)
        header = replace(header, checkpoints=points.checkpoints, uncovered=points.uncovered, warnings=warnings)

        limits = Limits(runner.max_num_reqs, runner.max_num_tokens, runner.decode_query_len)
        recorder = Recorder(self._settings, header, limits, runner.device, _log)
        separate_compile_cache(config, level, points.checkpoints)
        op.prepare(runner.device)
        op.direct_to(recorder)
        for install in points.installers:
            install(recorder)
        self._caches = caches = KVCaches(runner, recorder, points)
        RunnerTap(runner, recorder, points, caches)
        watch_weights(self._worker, recorder)
        MemoryGuard(self._worker, recorder, caches)
        self._header = header
        return recorder

    def _warm_up(self, *args: Any, **kwargs: Any) -> None:
        """Compiles the tap's kernels while vLLM compiles its own. Afterwards, it may forbid that."""
        if self._recorder is None or self._caches is None:
            return
        op.direct_to(self._recorder)  # a later warm-up captures graphs too
        if self._started:
            return
        try:
            self._caches.bind()
            self._recorder.warm_up({self._worker.model_config.dtype, torch.float32})
            self._header = replace(self._header, uncovered=self._header.uncovered + self._caches.uncovered)
        except Exception as error:
            _log.exception("tapreport could not read the caches")
            self._recorder, self._refusal = None, self._unsupported(error)
        self._caches.unbind()  # warm-up may replace them

    def _arm(self, *args: Any, **kwargs: Any) -> None:
        if self._started:
            return
        self._started = True
        self._header = replace(self._header, started=time.time())
        if self._recorder is not None:
            try:
                self._header = replace(self._header, **engine_facts(self._worker.model_runner))
            except Exception as error:
                self._recorder, self._refusal = None, self._unsupported(error)
        if self._recorder is None:
            self._leave_refusal(str(self._refusal))
            return
        for warning in self._header.warnings:
            announce(f"rank {self._header.rank}: {warning}")
        try:
            path = self._recorder.arm(self._header)
        except Exception as error:
            self._leave_refusal(f"its writer's process did not start ({error})")
            return
        announce(f"rank {self._header.rank} armed at level {self._header.level}, writing {path}")

    def _leave_refusal(self, reason: str) -> None:
        """The server goes on untapped. The file makes the report give the reason, not an empty success."""
        announce(f"rank {self._header.rank} is NOT RECORDING: {reason}")
        write_refusal(self._settings, self._header, reason)

    def _unsupported(self, error: Exception) -> str:
        version = self._header.versions["vllm"]
        return f"this model on vLLM {version} is unsupported ({type(error).__name__}: {error})"

    def _close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        if self._caches is not None:
            self._caches.unbind()
