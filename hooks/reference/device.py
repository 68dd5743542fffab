"""The one device that a recording's buffers are on. Rows from a model's other devices are copied to it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn


def device_of(module: nn.Module) -> torch.device:
    """A weight that is offloaded is on `meta` until it is used."""
    return next((each.device for each in module.parameters() if not each.is_meta), torch.device("cpu"))


def current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whichever device the addresses are on."""
    select = getattr(torch.get_device_module(device), "device", None)
    return select(device) if select else nullcontext()
