"""The family of Gated DeltaNet mixers."""

from typing import Any

import torch

from ..arguments import Method, is_a
from ..points import Points, Site
from .recurrent import states


def covers(module: Any) -> bool:
    return is_a(module, "QwenGatedDeltaNetAttention")


def points(site: Site) -> Points:
    mixer, heads = site.module, site.module.num_v_heads
    if site.level == "light":
        return states(site, heads)
    # Both are inside opaque ops. The kernel that verifies drafts also applies the norm that follows.
    fused = getattr(mixer, "enable_fused_gdn_spec_decode", False)
    op = Method(mixer, "_forward_core_fused_norm" if fused else "_forward_core")
    return Points.of(
        op.before(site.local("gdn.qkv"), "mixed_qkv"),
        # Together, as a row of very few numbers may be near zero, where any rounding looks large.
        op.before(site.local("gdn.gates"), lambda b, a: torch.cat([b, a], -1)),
        states(site, heads),
        op.after(site.by_head("gdn.normed" if fused else "gdn.out", heads), "core_attn_out"),
    )
