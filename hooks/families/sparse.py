"""Sparse MLA: the positions that each token attends to, and how many of them the kernel was planned for."""

import sys
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...tap.capture import Capture
from ...tap.record import Ints
from ..arguments import Method
from ..points import Points, Site


def choices(site: Site, op: Method) -> Points:
    """Taken where attention reads them, as a layer may reuse an earlier one's."""
    if _buffer(site.module) is None:
        return Points()

    def chosen(q: Tensor, attn_metadata: Any) -> Tensor | None:
        if attn_metadata is not None and not _buffer_is_in_use(attn_metadata):
            return None
        return torch.sort(_buffer(site.module)[: len(q)]).values  # a GPU's top-k comes in no fixed order

    return op.before(site.replicated("idx.topk", discrete=True), chosen)


def plans(sites: list[Site]) -> Points:
    """For all of a stage's layers at once: those of one cache group share a plan, and all share the buffer."""
    sparse = [site for site in sites if _buffer(site.module) is not None]
    return Points(after_forward=[partial(_note_plans, sparse)] if sparse else [])


def _buffer(layer: Any) -> Any:
    """[most tokens, most choices] of positions, filled up with -1."""
    impl = getattr(layer, "impl", None)
    return getattr(impl, "topk_indices_buffer", None) if getattr(impl, "is_sparse", False) else None


def _buffer_is_in_use(metadata: Any) -> bool:
    """Short prompts may attend densely, ShardQ reorders the rows, and GLM-5.3's fused kernel keeps its choices."""
    route = getattr(getattr(metadata, "prefill", None), "route", None)
    fused = getattr(sys.modules.get("vllm.models.glm5next.nvidia.sparse_indexer"), "SPECIALIZED_KPOOL", None)
    return (
        (route is None or route.name == "SPARSE_MQA")
        and getattr(metadata, "shardq", None) is None
        and not (fused is not None and fused.active())
    )


def _note_plans(sites: list[Site], capture: Capture, state: Any) -> None:
    seen = set()
    for site in sites:
        metadata = state.attn_metadata[site.module.layer_name]
        if id(metadata) not in seen and len(planned := _planned(metadata)):
            valid = (_buffer(site.module)[: len(planned)] >= 0).sum(1, dtype=torch.int32)
            capture.note(f"planned:L{site.layer}.kv", capture.upload(planned))
            capture.note(f"valid:L{site.layer}.kv", valid)
        seen.add(id(metadata))


def _planned(metadata: Any) -> Ints:
    """The lengths that the SM90 backend planned on the host, for the step's first tokens. Others have no plan."""
    plans: dict[Any, None] = dict.fromkeys(getattr(metadata, name, None) for name in ("state", "prefill_state"))
    lengths = [plan._lens_cpu.numpy()[: plan._qo_cpu.numpy()[-1]] for plan in plans if hasattr(plan, "_lens_cpu")]
    return np.concatenate([np.zeros(0, np.int64), *lengths])
