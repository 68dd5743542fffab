"""A tap's header, for a transformers model."""

import importlib.metadata
import secrets
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from tapreport.hooks.common.decoder_layer import experts_per_token
from tapreport.tap.format.records import Coordinates, Header
from tapreport.tap.settings import Settings

from .anatomy import Anatomy
from .points import ModelHooks


def describe(anatomy: Anatomy, points: ModelHooks, settings: Settings, device: torch.device) -> Header:
    """Call it inside the forward pass's autocast, whose dtype is the one that sets the noise."""
    model: Any = anatomy.entries[0]
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else model.dtype
    name = model.name_or_path or type(model).__name__
    quantization = getattr(model.config, "quantization_config", None) or {}
    method = (quantization if isinstance(quantization, dict) else vars(quantization)).get("quant_method")
    return Header(
        run=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
        started=time.time(),
        rank=0,
        coords=Coordinates(0, 0, 0),
        sizes=Coordinates(1, 1, 1),
        level=settings.level,
        model=str(Path(name).resolve()) if Path(name).exists() else name,
        dtype=str(dtype).removeprefix("torch."),
        device=device.type,
        checkpoints=points.checkpoints,
        quantized=bool(quantization),
        moe=any("expert" in name for name, _ in anatomy.stack.named_modules()),
        uncovered=points.uncovered,
        versions={library: importlib.metadata.version(library) for library in ("tapreport", "transformers", "torch")},
        engine={
            "name": "transformers",
            "model_class": type(model).__name__,
            "quantization": getattr(method, "value", method),
            "experts_per_token": experts_per_token(anatomy.config),
            "adapters": sorted({name for module in anatomy.stack.modules() for name in _active_adapters(module)})
            or None,
            "attention_backend": getattr(anatomy.config, "_attn_implementation", None),
        },
        settings=settings.describe(),
    )


def _active_adapters(module: Any) -> list[str]:
    """Of a layer that PEFT has wrapped."""
    if not hasattr(module, "base_layer") or getattr(module, "disable_adapters", True):
        return []
    return list(map(str, getattr(module, "active_adapters", ())))
