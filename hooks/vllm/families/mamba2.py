"""The family of Mamba2 mixers."""

from typing import Any

from tapreport.hooks.common.method import Method, is_a
from tapreport.hooks.common.points import HookPlan

from .context import VllmLayerContext
from .recurrent import states


def covers(module: Any) -> bool:
    return is_a(module, "MambaMixer2")


def points(context: VllmLayerContext) -> HookPlan:
    heads = context.module.num_heads
    if context.level == "light":
        return states(context, heads)
    op = Method(context.module, "conv_ssm_forward")  # all of the opaque op
    return HookPlan.of(
        op.before(context.local("ssm.in"), "projected_states"),
        states(context, heads),
        op.after(context.by_head("ssm.out", heads), "output"),
    )
