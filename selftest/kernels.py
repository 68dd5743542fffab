"""Holds a device's kernels to the plain torch ones, which run on the host."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import cast

import torch

from tapreport.tap.kernels import Kernels, kernels_for, plain

from . import kernel_cases as cases
from .kernel_cases import KernelCase

DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *([torch.float8_e8m0fnu] if hasattr(torch, "float8_e8m0fnu") else []),  # from torch 2.7
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool),
)
LOGITS_DTYPES = torch.bfloat16, torch.float16, torch.float32
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class KernelCheck:
    name: str
    cases: int
    failures: list[str]
    skipped: str | None = None  # why it could not run


def check_kernels(device: torch.device) -> Iterator[KernelCheck]:
    """On a CPU that includes the GPU's kernels, if TRITON_INTERPRET was set before Triton was imported."""
    own = kernels_for(device.type, may_wait=True)
    if own.BACKEND == plain.BACKEND:
        why = "numba is not installed" if device.type == "cpu" else "the Triton kernels cannot be imported"
        yield KernelCheck(f"{device.type} kernels", 0, [], f"{why}, so the reference itself is in use")
    else:
        yield from _check(own.BACKEND, own, device, is_slow=False)
    if device.type == "cpu":
        try:
            gpu = import_module("tapreport.tap.kernels.gpu")
        except ImportError as error:
            yield KernelCheck("interpreted triton", 0, [], f"the Triton kernels cannot be imported ({error})")
            return
        if gpu.IS_INTERPRETED:
            yield from _check("interpreted triton", cast(Kernels, gpu), device, is_slow=True)
        else:
            yield KernelCheck("interpreted triton", 0, [], "Triton was imported without TRITON_INTERPRET=1")


def _check(backend: str, kernels: Kernels, device: torch.device, is_slow: bool) -> Iterator[KernelCheck]:
    """The interpreter takes a second for ten thousand elements, so it gets fewer and narrower rows."""
    groups: dict[str, Callable[[], list[KernelCase]]] = {
        "fingerprints": lambda: [case for dtype in DTYPES for case in cases.tensors(dtype, is_slow)],
        "cache rows": lambda: [case for dtype in DTYPES for case in cases.caches(dtype, is_slow)],
        "logits": lambda: [case for dtype in LOGITS_DTYPES for case in cases.logits(dtype, is_slow)],
        "offsets past 4 GB": partial(cases.far_rows, device),
    }
    for name, make in groups.items():
        try:
            made = make()
        except MemoryError as error:
            yield KernelCheck(f"{backend}: {name}", 0, [], str(error))
            continue
        failures = [f"{case.name}: {wrong}" for case in made if (wrong := difference(case, kernels, device))]
        yield KernelCheck(f"{backend}: {name}", len(made), failures)


def difference(case: KernelCase, kernels: Kernels, device: torch.device) -> str | None:
    """What the kernels got wrong, if anything."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter's numpy meets the NaNs that are planted
        found, expected = case.run(kernels, device), case.run(cast(Kernels, plain), _HOST)
    wrong = [
        f"{name} ({int((~close).sum())} of {close.size})"
        for name, own in expected.items()
        if not (close := own.is_close(found[name])).all()
    ]
    return f"differs from the reference in {', '.join(wrong)}" if wrong else None
