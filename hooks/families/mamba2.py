"""The family of Mamba2 mixers."""

from typing import Any

from ..arguments import Method, is_a
from ..points import Points, Site
from .recurrent import states


def covers(module: Any) -> bool:
    return is_a(module, "MambaMixer2")


def points(site: Site) -> Points:
    heads = site.module.num_heads
    if site.level == "light":
        return states(site, heads)
    op = Method(site.module, "conv_ssm_forward")  # all of the opaque op
    return Points.of(
        op.before(site.local("ssm.in"), "projected_states"),
        states(site, heads),
        op.after(site.by_head("ssm.out", heads), "output"),
    )
