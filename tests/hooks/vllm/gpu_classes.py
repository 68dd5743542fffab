"""Prints what the tap makes of vLLM's GPU classes. test_gpu_classes.py calls this in an engine's process."""

import json
import sys
from types import SimpleNamespace
from typing import get_args
from unittest.mock import MagicMock, patch

import torch
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config.cache import CacheDType
from vllm.v1.attention.backends import composite, fa_utils
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from tapreport.hooks.vllm.families import attention, mla
from tapreport.hooks.vllm.families.context import VllmLayerContext

FLASHINFER = ["", ".decode", ".prefill", ".utils", ".mla", ".attention", ".cascade"]
NO_CLASS = ("TORCH_SDPA", "NO_ATTENTION", "CUSTOM")


def backends():
    """Some import FlashInfer, or use the GPU, as they load."""
    empty = torch.empty
    gpu = SimpleNamespace(gcnArchName="gfx942", major=9, minor=0, multi_processor_count=132)
    sys.modules.update({f"flashinfer{part}": MagicMock() for part in FLASHINFER})
    with (
        patch.object(torch.cuda, "get_device_properties", return_value=gpu),
        patch.multiple(fa_utils, create=True, flash_attn_varlen_func=None, get_scheduler_metadata=None),
        patch.object(torch, "empty", lambda *size, device=None, **rest: empty(*size, **rest)),
    ):
        return {each.name: each.get_class() for each in AttentionBackendEnum if each.name not in NO_CLASS}


def is_read(family, **attributes):
    shapes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_heads": 2, "num_kv_heads": 2}
    layer = SimpleNamespace(kv_sharing_target_layer_name=None, **shapes, **attributes)
    config = MagicMock()
    config.model_config.get_total_num_kv_heads.return_value = 2
    plan = family.points(VllmLayerContext(layer, 0, "light", 0, 1, False, config))
    assert bool(plan.cache_rows) != bool(plan.uncovered)
    return bool(plan.cache_rows)


def describe():
    known = backends()
    known["HALF_KNOWN"] = composite.create_composite_attention_backend(
        TritonAttentionBackend,
        known["ROCM_ATTN"],
        name="HalfKnown",
        backend_name="HALF_KNOWN",
        module=__name__,
        routing_policy=composite.MMPrefixAttentionRouting,
    )

    def read():
        return {
            name: is_read(mla if each.is_mla() else attention, attn_backend=each, kv_cache_dtype="auto")
            for name, each in known.items()
            if not each.__module__.startswith("vllm.models.") or not each.is_mla()  # their layers are no `MLAAttention`
        }

    def dtypes(family):
        plain = {"attn_backend": TritonAttentionBackend}
        return [dtype for dtype in get_args(CacheDType) if is_read(family, kv_cache_dtype=dtype, **plain)]

    found = {"backends": read(), "attention": dtypes(attention), "mla": dtypes(mla)}
    with patch.object(rocm_aiter_ops, "is_shuffle_kv_cache_enabled", return_value=True):
        found["shuffled"] = read()
    print("described:", json.dumps(found))
