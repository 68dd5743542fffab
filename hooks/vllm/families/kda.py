"""The family of Kimi Delta Attention mixers, as in Kimi Linear and GLM-5.3."""

from typing import Any

from tapreport.hooks.common.method import Method, is_a
from tapreport.hooks.common.points import HookPlan

from .context import VllmLayerContext
from .recurrent import states

_GLM = "Glm5NextLinearAttention"


def covers(module: Any) -> bool:
    return is_a(module, _GLM, "KimiGatedDeltaNetAttention", "KimiK3DeltaAttention")


def points(context: VllmLayerContext) -> HookPlan:
    mixer, heads = context.module, context.module.num_heads
    if context.level == "light":
        return states(context, heads)
    op = Method(mixer, "_forward")  # these models are not compiled, and piecewise graphs break here
    glm = is_a(mixer, _GLM)
    normed = not glm or getattr(mixer, "_norm_in_forward", False)
    return HookPlan.of(
        op.before(context.local("kda.qkv"), "qkv_proj_states" if glm else "mixed_qkv"),
        op.before(context.by_head("kda.gate", heads), lambda g1: g1[0]),
        op.before(context.by_head("kda.beta", heads), lambda beta: beta[0]),
        states(context, heads),
        op.after(context.by_head("kda.normed" if normed else "kda.out", heads), lambda core_attn_out: core_attn_out[0]),
    )
