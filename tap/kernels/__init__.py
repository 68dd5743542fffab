"""The fingerprint kernel, three times over: Triton for GPUs, numba for CPUs, and plain torch as the reference."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from .sources import Source, Table, Targets


class Kernels(Protocol):
    """Each call is one launch. `way` is the column of the order that says which row goes where."""

    def print_tensor(self, tensor: Tensor, source: Source, targets: Targets, way: int, rows: int) -> None:
        """Fingerprints the rows of one tensor, unless it has not the number of rows that the order expects."""

    def print_table(self, table: Table, index: Tensor, targets: Targets, way: int, rows: int) -> None:
        """Fingerprints row `index[i]` of each source, where the order asks for `i`."""

    def hash_table(self, table: Table, index: Tensor, out: Tensor, start: int, columns: int) -> None:
        """Writes int32 [index, columns] at byte `start` of `out`: the hashes' low halves, or 0 for no such row."""


@cache
def kernels_for(device_type: str) -> Kernels:
    """Imported late, as both compilers are heavy. vLLM depends on both, so a server never falls back."""
    name = {"cpu": "cpu", "cuda": "gpu", "xpu": "gpu"}.get(device_type, "plain")
    with suppress(ImportError):
        return cast(Kernels, import_module(f".{name}", __name__))
    return cast(Kernels, import_module(".plain", __name__))
