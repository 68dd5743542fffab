"""Some of vLLM's GPU models enter a block by another method than `forward`, or leave its output unfinished."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

from tapreport.hooks.common import decoder_layer, op
from tapreport.hooks.common.points import HookPlan, LayerContext

BLOCKS = {"self_attn", "linear_attn", "mixer", *decoder_layer.MLP_NAMES}
# These have no one stream as input or output, so a report lists their checkpoints as not taken.
UNWATCHED = {"forward_attn_res", "forward_ihc_fused", "forward_ll"}


class Unfinished:
    """As vLLM's `MoEOutput`."""


@pytest.mark.vllm
def test_every_way_past_forward_is_known():
    called = set()
    for path in Path(find_spec("vllm").origin).parent.glob("models/**/model.py"):
        for node in ast.walk(ast.parse(path.read_text())) if "xpu" not in path.parts else ():
            match node:
                case ast.Call(ast.Attribute(ast.Name("layer") | ast.Attribute(ast.Name("self")) as owner, method)):
                    if method.startswith("forward_") and getattr(owner, "attr", "mlp") in BLOCKS:
                        called.add(method)
    assert "forward_cuda" in called
    assert called - {*decoder_layer.TAKE_THE_INPUT, *decoder_layer.GIVE_THE_OUTPUT} <= UNWATCHED


@pytest.mark.parametrize("finished", [True, False])
def test_a_layer_that_is_called_in_halves(monkeypatch, finished):
    class Experts(nn.Sequential):
        def forward_unfinalized(self, hidden_states):
            return Unfinished()

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = Experts(nn.Linear(4, 4))

        def forward_after_input_norm(self, hidden_states, residual):
            return (self.mlp if finished else self.mlp.forward_unfinalized)(hidden_states), residual

    layer, taken, x = Layer(), {}, torch.randn(3, 4)
    monkeypatch.setattr(op, "take", taken.__setitem__)
    plan = decoder_layer.layer_points(
        LayerContext(layer, 0, "deep", 0, 1, False), None, HookPlan(), HookPlan(), "local"
    )
    for install in plan.installers:
        install(None)
    output, _ = layer.forward_after_input_norm(x, 2 * x)
    expected = {"L0.mlp.in": x} | ({"L0.mlp.out": output, "L0.resid": output + 2 * x} if finished else {})
    torch.testing.assert_close(taken, expected)
