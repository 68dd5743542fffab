"""Has a worker's weights fingerprinted when it has started, and before the first step after an update or a wake-up.

Waiting for the step makes one update of a trainer's many calls, and never reads weights that are asleep or half sent.
"""

from collections.abc import Iterator, Sized
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from vllm.model_executor.layers.linear import ReplicatedLinear, RowParallelLinear

from tapreport.hooks.common.patch import Watcher, watch
from tapreport.tap.format.records import LOST_WEIGHTS
from tapreport.tap.format.weights import DISCARD, LOAD, RELOAD, UPDATE, WAKE
from tapreport.tap.recorder import NamedTensor, Recorder

_CAUSES = {"reload_weights": UPDATE, "update_weights": UPDATE, "reset_weights": DISCARD, "wake_up": WAKE}
_UPDATES = ("reload_weights", "update_weights", "reset_weights")
_UNSHARDED_WIDTHS = ("hidden_size", "head_dim", "q_lora_rank", "kv_lora_rank")


def watch_weights(worker: Any, recorder: Recorder) -> None:
    """Call it when the model has loaded."""
    tap, runner = _WeightTap(worker, recorder), worker.model_runner
    guarded = partial(recorder.guarded, LOST_WEIGHTS, in_step=False)
    watch(
        worker,
        "compile_or_warm_up_model",
        before=partial(_compile_kernels, runner, recorder),
        after=guarded(tap.fingerprint_weights),
    )
    watch(runner, "execute_model", before=guarded(tap.before_step))
    watchers: list[tuple[Any, str, Watcher]] = [
        (worker, method, partial(tap.note, cause)) for method, cause in _CAUSES.items()
    ]
    # Trainers often call the model's own loader, from a worker extension.
    watchers += [
        (worker, "sleep", tap.slept),
        (worker, "reload_weights", tap.reloaded),
        (runner.model, "load_weights", tap.loaded),
    ]
    for target, method, after in watchers:
        if hasattr(type(target), method):
            watch(target, method, after=guarded(after))
    for target, method in [(runner.model, "load_weights"), *((worker, name) for name in _UPDATES)]:
        if hasattr(type(target), method):
            watch(target, method, before=lambda *args, **kwargs: recorder.count_weight_update())


def _compile_kernels(runner: Any, recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    """Once it has warmed up, vLLM may forbid compiling. The weights wait, as warm-up may still repack them."""
    with suppress(Exception):  # it recurs when there is a tap to say so in
        recorder.warm_up_weights(each.tensor for each in _named_tensors(runner))


class _WeightTap:
    def __init__(self, worker: Any, recorder: Recorder) -> None:
        self._worker, self._runner, self._recorder = worker, worker.model_runner, recorder
        self._causes = {LOAD}
        self._version = 0
        self._received: list[int | None] = []

    def note(self, cause: str, *args: Any, **kwargs: Any) -> None:
        self._causes.add(cause)
        self._version += 1

    def slept(self, _: None, level: int = 1, *args: Any, **kwargs: Any) -> None:
        if level == 2:
            self.note(DISCARD)

    def reloaded(self, _: None, weights_iterator: Any = None, weights_path: Any = None, *args: Any, **_kw: Any) -> None:
        if weights_iterator is None and weights_path is None:
            self._causes.add(RELOAD)

    def loaded(self, names: Any, *args: Any, **kwargs: Any) -> None:
        self.note(UPDATE)
        self._received.append(len(names) if isinstance(names, Sized) else None)

    def before_step(self, scheduled: Any, intermediate_tensors: Any = None, dummy_run: bool = False, **_: Any) -> None:
        if not self._causes or dummy_run or getattr(self._worker, "_weight_update_active", False):
            return
        if scheduled.total_num_scheduled_tokens:
            self.fingerprint_weights()

    def fingerprint_weights(self, *args: Any, **kwargs: Any) -> None:
        causes, version, counts = sorted(self._causes), self._version, self._received
        self._causes, self._received = set(), []
        if not causes:
            return
        received = sum(filter(None, counts)) if counts and None not in counts else None
        self._recorder.record_weights(list(_named_tensors(self._runner)), causes, version, received)


def _named_tensors(runner: Any) -> Iterator[NamedTensor]:
    model, config = runner.model, runner.model_config.hf_text_config
    widths = {width for name in _UNSHARDED_WIDTHS if isinstance(width := getattr(config, name, None), int)}
    balanced = runner.parallel_config.enable_eplb  # experts then move between ranks
    for name, parameter in model.named_parameters():
        path, _, own = name.rpartition(".")
        replicated = _is_replicated(model.get_submodule(path), own, parameter, widths)
        for part, tensor in _plain_tensors(name, parameter):
            yield NamedTensor(part, tensor, replicated=replicated, moves=balanced and not replicated)
    for name, buffer in model.named_buffers():
        yield from (NamedTensor(part, tensor, buffer=True, moves=True) for part, tensor in _plain_tensors(name, buffer))


def _is_replicated(module: nn.Module, name: str, parameter: Tensor, widths: set[int]) -> bool:
    """Only where the layer's class says so. A norm that is sharded has a loader that picks its shard."""
    if isinstance(module, ReplicatedLinear | RowParallelLinear):
        return name == "bias" or (name == "weight" and isinstance(module, ReplicatedLinear))
    loader = getattr(getattr(parameter, "weight_loader", None), "__name__", "default_weight_loader")
    whole = loader == "default_weight_loader" and parameter.dim() == 1 and len(parameter) in widths
    return whole and any(base.__name__.endswith(("RMSNorm", "LayerNorm")) for base in type(module).__mro__)


def _plain_tensors(name: str, tensor: Any) -> Iterator[tuple[str, Tensor]]:
    """Some quantized weights keep their bytes in inner tensors."""
    if isinstance(partitions := getattr(tensor, "partitions", None), dict):
        inner = partitions
    elif is_traceable_wrapper_subclass(tensor):
        inner = {part: getattr(tensor, part) for part in tensor.__tensor_flatten__()[0]}
    else:
        yield name, tensor.data
        return
    for part, each in inner.items():
        yield from _plain_tensors(f"{name}.{part}", each)
