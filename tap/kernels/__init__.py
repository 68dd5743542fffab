"""The kernels, in three versions: Triton for GPUs, numba for CPUs, and plain torch as the reference."""

from functools import cache
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from .descs import DescTable, OutputBuffers, TensorDesc


class Kernels(Protocol):
    """Each call only queues work. `row_kind` is the column of the row map that says which row goes where.

    An `index` is int64 and contiguous: [entries], or [index rows, entries] for tensors of several cache groups. `cells`
    limits a call to some of its work: int64, with `i * layers + layer` for the `i`th row of each tensor that is wanted.
    """

    BACKEND: str

    def fingerprint_tensor(
        self, tensor: Tensor, desc: TensorDesc, outputs: OutputBuffers, row_kind: int, rows: int
    ) -> None:
        """Fingerprints the rows of one tensor, if it has the number of rows that the row map expects."""

    def fingerprint_cache(
        self,
        table: DescTable,
        index: Tensor,
        outputs: OutputBuffers,
        row_kind: int,
        rows: int,
        cells: Tensor | None = None,
    ) -> None:
        """Fingerprints row `index[entry]` of each tensor, for each entry of the row map. Cells count the map's rows."""

    def hash_cache(
        self, table: DescTable, index: Tensor, out: Tensor, start: int, columns: int, cells: Tensor | None = None
    ) -> None:
        """Writes int32 [entries, columns] at byte `start` of `out`: the hashes' low halves, or 0 for no such row.

        With `cells`, those must be 0 before.
        """

    def sum_cache(self, table: DescTable, index: Tensor, out: Tensor, start: int, columns: int) -> None:
        """The same with float32: each row's first signed sum, which is not finite if a value in the row is not."""

    def top_logits(self, logits: Tensor, ids: Tensor, values: Tensor) -> None:
        """Fills int64 and float32 [rows, at most 64] with each row's best logits, in order. NaN is the best of all."""

    def fingerprint_logits(
        self, logits: Tensor, desc: TensorDesc, outputs: OutputBuffers, rows: int, ids: Tensor, values: Tensor
    ) -> None:
        """`fingerprint_tensor` and `top_logits` in one, for a row map that takes every row of the logits."""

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
            why = f"the Triton kernels cannot be imported ({type(error).__name__}: {error})"
    if device_type != "cpu" and not may_wait:
        raise NoKernelsError(f"{why}, and the plain torch kernel would make every step wait for the device")
    return cast(Kernels, import_module(".plain", __name__))
