"""Lists all that the real recorder would queue on a GPU, for decode steps at a model's shape."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fixtures.offline_gpu import H100, Launch, compile_only
from tapreport.selftest.shapes import DecodeSteps, ModelShape
from tapreport.tap import recorder
from tapreport.tap.capture.ring import D2HRing
from tapreport.tap.capture.step_buffer import StepBuffer
from tapreport.tap.kernels import gpu

from .costs import Cost, cost_of


class StepCosts:
    """Make only one in a process. Torch's own ops move a few kilobytes, and count as launches alone."""

    def __init__(self) -> None:
        self._costs: list[Cost] | None = None
        self.late_compilations = 0  # after the recorder's warm-up
        self._compiled: set[int] = set()
        compile_only(H100, self._on_launch)

    def of(self, shape: ModelShape, batch: int, steps: int) -> list[list[Cost]]:
        found = []
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.object(recorder, "kernels_for", lambda *_: gpu),
            DecodeSteps(shape, batch, torch.device("cpu"), Path(folder)) as decoding,
        ):
            for _ in range(steps):
                decoding.prepare()
                with self._listing() as costs:
                    decoding.step()
                found.append(costs)
                decoding.recorder.drain()
        return found

    def _on_launch(self, launch: Launch) -> None:
        if self._costs is not None:
            self.late_compilations += id(launch.compiled) not in self._compiled
            self._costs.append(cost_of(launch))
        self._compiled.add(id(launch.compiled))

    @contextmanager
    def _listing(self) -> Iterator[list[Cost]]:
        """On the CPU an upload is no op, and a copy to the host lacks the two that say that it has arrived."""
        costs: list[Cost] = []

        def counted(method: Callable[..., Any], cost: Callable[[Any], list[Cost]]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                before, result = len(costs), method(*args, **kwargs)
                costs[before:] = cost(result)
                return result

            return call

        class Ops(TorchDispatchMode):  # type: ignore[no-untyped-call]
            def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = op(*args, **kwargs or {})
                tensors = [each for each in args if isinstance(each, torch.Tensor)]
                is_view = isinstance(result, list) or any(_shares(result, each) for each in tensors)
                if op._schema.is_mutable or not (is_view or "empty" in str(op)):
                    costs.append(Cost(str(op)))
                return result

        def sent(to: Any) -> list[Cost]:
            return [Cost("copy to the host", bytes_to_host=to.size), Cost("aten.fill_"), Cost("copy to the host")]

        self._costs = costs
        with (
            patch.object(D2HRing, "send", counted(D2HRing.send, sent)),
            patch.object(StepBuffer, "upload", counted(StepBuffer.upload, lambda _: [Cost("copy to the device")])),
            Ops(),  # type: ignore[no-untyped-call]
        ):
            yield costs
        self._costs = None


def _shares(result: object, tensor: torch.Tensor) -> bool:
    return (
        isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
    )
