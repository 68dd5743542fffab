"""GLM-5.3's decoder layers, whose blocks read from and write to several residual streams (hyper-connections).

Its mixers are the families `kda` and `mla`. Its specialized decode never calls a layer's `forward`, and may leave a
block's output unreduced. So the blocks' edges are taken at the hyper-connection ops, which both paths go through.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tapreport.hooks.common import op
from tapreport.hooks.common.method import is_a
from tapreport.hooks.common.patch import watch
from tapreport.hooks.common.points import HookPlan
from tapreport.tap.format.records import Checkpoint

from .context import VllmLayerContext, specialized_decode

_LOST = "a hyper-connection's checkpoints"


def covers(layer: Any) -> bool:
    return is_a(layer, "Glm5NextDecoderLayer") and bool(layer.mhc)


def layer_points(context: VllmLayerContext, mixer: HookPlan, experts: HookPlan, layout: str) -> HookPlan:
    """The `deep` checkpoints of the layer `context`, around those of its two blocks."""

    def declared(*parts: str) -> HookPlan:
        return HookPlan([context.replicated(part) for part in parts])

    return HookPlan.of(
        HookPlan([Checkpoint("embed")] if context.layer == 0 else [], [lambda recorder: _watch_layer(context.module)]),
        declared("attn.in"),
        mixer,
        declared("attn.out", "hc.attn", "hc.streams", "mlp.in"),
        experts,
        declared("mlp.out", "hc.mlp", "resid"),
    )


def model_points(model: nn.Module, layers: list[VllmLayerContext], first_stage: bool) -> HookPlan:
    """The specialized decode reaches some of the layers' checkpoints through an op of its own."""
    if (decode := specialized_decode(model)) is None:
        return HookPlan()
    return HookPlan(installers=[lambda _: watch(decode, "reduced_boundary", after=op.guarded(_LOST, _after_reducing))])


def _watch_layer(layer: Any) -> None:
    """One op ends a block, by mixing its output into the streams, and makes the next block's input from them."""
    number = layer.layer_idx

    def first(results: tuple[Tensor, ...], x: Tensor, *args: Any, **kwargs: Any) -> None:
        if number == 0:
            op.take("embed", x[:, 0])  # the streams start as copies of it
        op.take(f"L{number}.attn.in", results[2])

    def entering(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, hc_fn: Tensor, *args: Any, **_: Any) -> None:
        _take_block(*_ended(layer, hc_fn), x, post, comb)

    def leaving(
        results: Any, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, hc_fn: Tensor, *args: Any, **_: Any
    ) -> None:
        _take_results(layer, hc_fn, results)

    def last(streams: Tensor, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> None:
        _take_block(number, "mlp", x, post, comb)
        op.take(f"L{number}.resid", streams.flatten(1))

    watch(layer, "hc_pre", after=op.guarded(_LOST, first))
    watch(layer, "hc_fused_post_pre", before=op.guarded(_LOST, entering), after=op.guarded(_LOST, leaving))
    watch(layer, "hc_post", after=op.guarded(_LOST, last))


def _after_reducing(
    results: Any, layer: Any, x: Any, residual: Tensor, post: Tensor, comb: Tensor, fn: Tensor, *args: Any, **_: Any
) -> None:
    """`x` is one rank's partial sum. The weights come from a side stream, which this op has just waited for."""
    _take_block(*_ended(layer, fn), None, post, comb)
    _take_results(layer, fn, results)


def _ended(layer: Any, fn: Tensor) -> tuple[int, str]:
    """The layer and block that an op ends. `fn` is the projection for the block that it begins."""
    return (layer.layer_idx, "attn") if fn is layer.hc_ffn_fn else (layer.layer_idx - 1, "mlp")


def _take_block(number: int, block: str, output: Tensor | None, post: Tensor, comb: Tensor) -> None:
    if output is not None:
        op.take(f"L{number}.{block}.out", output)
    op.take(f"L{number}.hc.{block}", torch.cat([post.flatten(1), comb.flatten(1)], 1))


def _take_results(layer: Any, fn: Tensor, results: tuple[Tensor, ...]) -> None:
    (number, block), (streams, _, _, normed) = _ended(layer, fn), results
    op.take(f"L{number}.hc.streams" if block == "attn" else f"L{number}.resid", streams.flatten(1))
    op.take(f"L{number}.mlp.in" if block == "attn" else f"L{number + 1}.attn.in", normed)
