"""The family of Gated DeltaNet mixers."""

from typing import Any

import torch

from tapreport.hooks.common.method import Method, is_a
from tapreport.hooks.common.points import HookPlan

from .context import VllmLayerContext
from .recurrent import states


def covers(module: Any) -> bool:
    return is_a(module, "QwenGatedDeltaNetAttention")


def points(context: VllmLayerContext) -> HookPlan:
    mixer, heads = context.module, context.module.num_v_heads
    if context.level == "light":
        return states(context, heads)
    # Both are inside opaque ops. The kernel that verifies drafts also applies the norm that follows.
    fused = getattr(mixer, "enable_fused_gdn_spec_decode", False)
    op = Method(mixer, "_forward_core_fused_norm" if fused else "_forward_core")
    return HookPlan.of(
        op.before(context.local("gdn.qkv"), "mixed_qkv"),
        # Together, as a row of very few numbers may be near zero, where any rounding looks large.
        op.before(context.local("gdn.gates"), lambda b, a: torch.cat([b, a], -1)),
        states(context, heads),
        op.after(context.by_head("gdn.normed" if fused else "gdn.out", heads), "core_attn_out"),
    )
