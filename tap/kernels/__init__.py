"""The kernels, in three versions: Triton for GPUs, numba for CPUs, and plain torch as the reference."""

from functools import cache
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from .descs import DescTable, OutputBuffers, TensorDesc


class Kernels(Protocol):
    """Each call is one launch. `row_kind` is the column of the row map that says which row goes where."""

    BACKEND: str

    def fingerprint_tensor(
        self, tensor: Tensor, desc: TensorDesc, outputs: OutputBuffers, row_kind: int, rows: int
    ) -> None:
        """Fingerprints the rows of one tensor, if it has the number of rows that the row map expects."""

    def fingerprint_cache(
        self, table: DescTable, index: Tensor, outputs: OutputBuffers, row_kind: int, rows: int
    ) -> None:
        """Fingerprints row `index[i]` of each tensor, where the row map asks for `i`."""

    def hash_cache(self, table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
        """Writes int32 [index, columns] at byte `start` of `out`: the hashes' low halves, or 0 for no such row."""

    def sum_cache(self, table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
        """The same with float32: each row's first signed sum, which is not finite if a value in the row is not."""

    def score_tokens(self, logits: Tensor, token_ids: Tensor, plan: Tensor, out: Tensor) -> None:
        """Fills `out`, a `scores.SCORE` for each row of `logits`.

        `plan` is float32 [rows, 2]: the index of the row's token in `token_ids`, which is int64, and its temperature.
        """


class NoKernelsError(RuntimeError):
    """The device has no kernel that a server can use."""


@cache
def kernels_for(device_type: str, may_wait: bool = False) -> Kernels:
    """The plain kernel waits for the device. That is harmless on a CPU, and elsewhere the caller must allow it.

    The compilers are imported late, as they are heavy.
    """
    why = f"there is no fingerprint kernel for {device_type}"
    if name := {"cpu": "cpu", "cuda": "gpu", "xpu": "gpu"}.get(device_type):
        try:
            return cast(Kernels, import_module(f".{name}", __name__))
        except Exception as error:  # a broken install raises many kinds
            why = f"Triton cannot be imported ({type(error).__name__}: {error})"
    if device_type != "cpu" and not may_wait:
        raise NoKernelsError(f"{why}, and the plain torch kernel would make every step wait for the device")
    return cast(Kernels, import_module(".plain", __name__))
