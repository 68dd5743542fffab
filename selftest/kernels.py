"""Holds the device's kernels to the reference in plain torch."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tapreport.tap.kernels import kernels_for, plain
from tapreport.tap.kernels.whole_tensor import fingerprint

_WIDTHS = (1, 100, 4096)


@dataclass(frozen=True)
class KernelCheck:
    name: str
    cases: int
    failures: list[str]
    skipped: str | None  # why it could not run


def check_kernels(device: torch.device) -> Iterator[KernelCheck]:
    kernels, name = kernels_for(device.type), "hashes of bfloat16"
    if kernels.BACKEND == plain.BACKEND:
        yield KernelCheck(name, 0, [], "the reference is the only kernel here: install numba")
        return
    generator, failures = torch.Generator().manual_seed(0), []
    for width in _WIDTHS:
        rows = torch.randn(4, width, generator=generator).bfloat16()
        found, wanted = fingerprint(rows.to(device), kernels=kernels).cpu(), plain.fingerprint(rows)
        if not torch.equal(found[:, 0], wanted[:, 0]):
            failures.append(f"rows of {width} elements have other hashes")
    yield KernelCheck(name, len(_WIDTHS), failures, None)
