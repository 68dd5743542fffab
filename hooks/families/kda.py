"""The family of Kimi Delta Attention mixers, as in Kimi Linear and GLM-5.3."""

from typing import Any

from ..arguments import Method, is_a
from ..points import Points, Site
from .recurrent import states

_GLM = "Glm5NextLinearAttention"


def covers(module: Any) -> bool:
    return is_a(module, _GLM, "KimiGatedDeltaNetAttention", "KimiK3DeltaAttention")


def points(site: Site) -> Points:
    mixer, heads = site.module, site.module.num_heads
    if site.level == "light":
        return states(site, heads)
    op = Method(mixer, "_forward")  # these models are not compiled, and piecewise graphs break here
    glm = is_a(mixer, _GLM)
    normed = not glm or getattr(mixer, "_norm_in_forward", False)
    return Points.of(
        op.before(site.local("kda.qkv"), "qkv_proj_states" if glm else "mixed_qkv"),
        op.before(site.by_head("kda.gate", heads), lambda g1: g1[0]),
        op.before(site.by_head("kda.beta", heads), lambda beta: beta[0]),
        states(site, heads),
        op.after(site.by_head("kda.normed" if normed else "kda.out", heads), lambda core_attn_out: core_attn_out[0]),
    )
