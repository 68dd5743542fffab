"""Has a worker's weights fingerprinted when it has started, and before the first step after an update or a wake-up.

Waiting for the step makes one update of a trainer's many calls, and never reads weights that are asleep or half sent.
"""

from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from vllm.model_executor.layers.linear import ReplicatedLinear, RowParallelLinear
from vllm.model_executor.offloader import get_offloader

from tapreport.hooks.common.patch import Watcher, watch
from tapreport.tap.format.records import LOST_WEIGHTS
from tapreport.tap.format.weights import DISCARD, LOAD, RELOAD, UPDATE, WAKE
from tapreport.tap.recorder import NamedTensor, Recorder

from .runner_v2 import is_traffic

_UNSHARDED_WIDTHS = ("hidden_size", "head_dim", "q_lora_rank", "kv_lora_rank")


def watch_weights(worker: Any, recorder: Recorder) -> None:
    """Call it when the model has loaded."""
    tap, runner = _WeightTap(worker, recorder), worker.model_runner
    guarded = partial(recorder.guarded, LOST_WEIGHTS, in_step=False)
    watch(
        worker,
        "compile_or_warm_up_model",
        before=partial(_compile_kernels, runner, recorder),
        after=guarded(tap.warmed_up),
    )
    watch(runner, "execute_model", before=guarded(tap.before_step))
    # Trainers often call the runner or a model's own loader, from a worker extension.
    watchers: list[tuple[Any, str, Watcher | None, Watcher | None]] = [
        (worker, "sleep", None, tap.slept),
        (worker, "wake_up", None, partial(tap.note, WAKE)),
        (worker, "reset_weights", tap.count_update, partial(tap.note, DISCARD)),
        (worker, "update_weights", tap.before_chunk, tap.received_chunk),
        (runner, "reload_weights", tap.count_update, tap.reloaded),
        (runner.model, "load_weights", tap.count_update, tap.loaded),
        (runner.get_draft_model(), "load_weights", tap.note_draft_update, None),
    ]
    for target, method, before, after in watchers:
        if hasattr(type(target), method):
            watch(target, method, before=before and guarded(before), after=after and guarded(after))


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
        self._draft_modules: list[nn.Module] = []  # if the draft model was updated since the last fingerprints

    def count_update(self, *args: Any, **kwargs: Any) -> None:
        self._recorder.count_weight_update()

    def before_chunk(self, *args: Any, **kwargs: Any) -> None:
        if self._worker._weight_update_is_draft:
            self.note_draft_update()
        else:
            self.count_update()

    def received_chunk(self, *args: Any, **kwargs: Any) -> None:
        if not self._worker._weight_update_is_draft:
            self.note(UPDATE)

    def note_draft_update(self, *args: Any, **kwargs: Any) -> None:
        """It is no update of the target, but it may write to an embedding or a head that the two share."""
        self._draft_modules = list(self._runner.get_draft_model().modules())

    def note(self, cause: str, *args: Any, **kwargs: Any) -> None:
        self._causes.add(cause)
        self._version += 1

    def slept(self, _: None, level: int = 1, *args: Any, **kwargs: Any) -> None:
        if level == 2:
            self.note(DISCARD)

    def reloaded(self, _: None, weights_iterator: Any = None, weights_path: Any = None, *args: Any, **_kw: Any) -> None:
        self.note(UPDATE)
        if weights_iterator is None and weights_path is None:
            self._causes.add(RELOAD)

    def loaded(self, names: Any, *args: Any, **kwargs: Any) -> None:
        self.note(UPDATE)
        self._received.append(len(names) if isinstance(names, Sized) else None)

    def warmed_up(self, *args: Any, **kwargs: Any) -> None:
        if LOAD in self._causes:  # a later warm-up may come in the middle of an update
            self._fingerprint()

    def before_step(self, scheduled: Any, *args: Any, **kwargs: Any) -> None:
        if not self._causes or not is_traffic(scheduled) or getattr(self._worker, "_weight_update_active", False):
            return
        if scheduled.total_num_scheduled_tokens:
            self._fingerprint()

    def _fingerprint(self) -> None:
        causes, version, counts, draft = sorted(self._causes), self._version, self._received, self._draft_modules
        self._causes, self._received, self._draft_modules = set(), [], []
        received = sum(filter(None, counts)) if counts and None not in counts else None
        self._recorder.record_weights(list(_named_tensors(self._runner, draft)), causes, version, received)


def _named_tensors(runner: Any, updated_draft: Sequence[nn.Module] = ()) -> Iterator[NamedTensor]:
    model, config = runner.model, runner.model_config.hf_text_config
    widths = {width for name in _UNSHARDED_WIDTHS if isinstance(width := getattr(config, name, None), int)}
    balanced = runner.parallel_config.enable_eplb  # experts then move between ranks
    shared = {id(parameter) for module in updated_draft for parameter in module.parameters(recurse=False)}
    prefetched = _prefetch_buffers()
    for name, parameter in model.named_parameters():
        if getattr(parameter, "retired", False):  # no kernel reads it, and it may hold NaN
            continue
        path, _, own = name.rpartition(".")
        replicated = _is_replicated(model.get_submodule(path), own, parameter, widths)
        moves = (balanced and not replicated) or id(parameter) in shared
        for part, tensor in _plain_tensors(name, parameter):
            is_elsewhere = bool(prefetched) and tensor.data_ptr() in prefetched
            yield NamedTensor(part, tensor.to("meta") if is_elsewhere else tensor, replicated=replicated, moves=moves)
    for name, buffer in model.named_buffers():
        yield from (NamedTensor(part, tensor, buffer=True, moves=True) for part, tensor in _plain_tensors(name, buffer))


def _prefetch_buffers() -> set[int]:
    """The addresses that offloaded layers take turns in, filled by another stream. Their weights count as unread."""
    pool = getattr(get_offloader(), "buffer_pool", None)
    return {buffer.data_ptr() for slots in pool._buffers.values() for buffer in slots} if pool else set()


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
