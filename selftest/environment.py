"""Finds the device, and says what a bug report needs to know of it. Nothing here names the host or the user."""

import importlib.metadata
import platform
import re
import subprocess
from dataclasses import dataclass

import numpy as np
import torch

from tapreport.analyze.result.errors import InputError
from tapreport.tap.kernels import kernels_for


@dataclass(frozen=True)
class Environment:
    device: str  # cpu, or cuda with its index
    device_name: str
    capability: str | None
    memory_gb: float | None
    driver: str | None
    kernels: str  # the fingerprint kernels' backend
    versions: dict[str, str | None]


def find_environment(wanted: str | None) -> Environment:
    """By default the first GPU, or else the CPU. It starts CUDA, after which a process cannot fork."""
    if wanted is not None and not re.fullmatch(r"cpu|cuda(:\d{1,9})?", wanted):
        raise InputError(f"--device {wanted!r} is not valid: use cpu, cuda or cuda:N")
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted is None and not gpus):
        return Environment("cpu", platform.machine(), None, None, None, kernels_for("cpu").BACKEND, _versions())
    if (index := int((wanted or "").partition(":")[2] or 0)) >= gpus:
        raise InputError(
            f"--device {wanted} does not exist: torch {torch.__version__} finds {gpus or 'no'} CUDA devices"
        )
    gpu = torch.cuda.get_device_properties(index)
    return Environment(
        device=f"cuda:{index}",
        device_name=gpu.name,
        capability=f"{gpu.major}.{gpu.minor}",
        memory_gb=round(gpu.total_memory / 1e9, 1),
        driver=_driver_version(),
        kernels=kernels_for("cuda", may_wait=True).BACKEND,
        versions=_versions(),
    )


def _versions() -> dict[str, str | None]:
    return {
        "tapreport": _installed("tapreport"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": _installed("triton"),
        "numba": _installed("numba"),
        "numpy": np.__version__,
    }


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        said = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found[0] if (found := re.match(r"\d[\d.]+", said)) else None
