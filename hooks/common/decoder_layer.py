"""The `deep` checkpoints of a decoder layer, found by its structure and not by its model's name."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from tapreport.tap.format.records import Checkpoint
from tapreport.tap.recorder import Recorder

from . import op
from .patch import watch
from .points import HookPlan, LayerContext

Pick = Callable[[Any], Tensor | None]
MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "moe")
# Some of vLLM's models call these in place of a module, which goes past its hooks.
_WHOLE = ("forward_cuda", "forward_with_positions")
TAKE_THE_INPUT = (*_WHOLE, "forward_input_norm", "forward_partials", "forward_unfinalized", "project")
GIVE_THE_OUTPUT = (*_WHOLE, "forward_after_input_norm", "forward_projected")


def embedding(first_layer: nn.Module) -> HookPlan:
    """Taken where it enters the first layer, so that scaling and media are in it."""
    return tap_module(first_layer, Checkpoint("embed"), entering=True)


def layer_points(
    context: LayerContext, mixer: nn.Module | None, inner: HookPlan, experts: HookPlan, layout: str
) -> HookPlan:
    """`mixer` is the child that holds the layer's cache. `inner` are its family's checkpoints."""
    layer, at = context.module, partial(context.replicated, layout=layout)

    def around(block: nn.Module, name: str, within: HookPlan) -> HookPlan:
        entering = tap_module(block, at(f"{name}.in"), entering=True)
        return HookPlan.of(entering, within, tap_module(block, at(f"{name}.out")))

    found = HookPlan.of(inner if mixer is None else around(mixer, "attn", inner))
    if (mlp := _find_mlp(layer, mixer)) is not None:
        found.extend(around(mlp, "mlp", experts))
    elif any(_has_matrices(child) for child in layer.children() if child is not mixer):  # some layers are all mixer
        found.extend(
            HookPlan.of(experts, context.lacks("mlp", f"no single MLP block was found in {type(layer).__name__}"))
        )
    found.extend(tap_module(layer, at("resid"), pick=first_activation if _adds_last(layer) else _residual))
    return found


def _find_mlp(layer: nn.Module, mixer: nn.Module | None) -> nn.Module | None:
    blocks = {
        name: child
        for name, child in layer.named_children()
        if child is not mixer and any(child.children()) and _has_matrices(child)
    }
    named = [blocks[name] for name in MLP_NAMES if name in blocks] or list(blocks.values())
    return named[0] if len(named) == 1 else None


def _has_matrices(module: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in module.parameters())


def _adds_last(layer: nn.Module) -> bool:
    """Whether `forward` ends by adding the residual itself, as Granite's does, and returns a stale one beside it.

    The tensors cannot tell, and a hook that kept notes between calls would be a side effect in a compiled graph.
    """
    try:
        body = ast.parse(textwrap.dedent(inspect.getsource(type(layer).forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    match getattr(body, "body", ()):
        case [*_, ast.Assign(targets=[ast.Name(id=stream)], value=ast.BinOp(op=ast.Add()) as total), ast.Return(pair)]:
            terms = {node.id for node in ast.walk(total) if isinstance(node, ast.Name)}
            returned = [getattr(element, "id", None) for element in getattr(pair, "elts", ())]
            return len(returned) == 2 and returned[0] == stream and returned[1] in terms
    return False


def first_activation(values: Any) -> Tensor | None:
    """Among a module's arguments or outputs."""
    if isinstance(values, dict):
        values = tuple(values.values())
    candidates = values if isinstance(values, tuple | list) else (values,)
    return next((v for v in candidates if isinstance(v, Tensor) and v.is_floating_point() and v.dim() > 1), None)


def _residual(output: Any) -> Tensor | None:
    """Native layers return the stream in two parts, for the next fused norm to add."""
    match output:
        case (Tensor() as hidden, Tensor() as residual) if hidden.shape == residual.shape:
            return hidden + residual
        case (Tensor(), (_, nn.Module())):  # the MLP's output has yet to go through that module
            return None
        case (pending, *_) if not isinstance(pending, Tensor):  # the next norm finishes the experts' sum
            return None
    return first_activation(output)


def tap_module(
    module: nn.Module, checkpoint: Checkpoint, *, entering: bool = False, pick: Pick = first_activation
) -> HookPlan:
    hooks = module._forward_pre_hooks if entering else module._forward_hooks
    ids: list[int] = []
    name = checkpoint.name

    def take(_: nn.Module, args: tuple[Any, ...], last: Any) -> None:
        # `last` is the keyword arguments on the way in, and the output on the way out.
        tensor = pick((last.get("hidden_states"), *args, *last.values()) if entering else last)
        if tensor is not None:
            op.take(name, tensor)

    def install(recorder: Recorder) -> None:
        hook = op.guarded("a block's checkpoint", take)
        register = partial(module.register_forward_pre_hook, with_kwargs=True)
        ids.append((register(hook) if entering else module.register_forward_hook(hook)).id)
        for method in TAKE_THE_INPUT if entering else GIVE_THE_OUTPUT:
            if not hasattr(type(module), method):
                continue
            if entering:
                watch(module, method, before=lambda *args, **kwargs: hook(module, args, kwargs))
            else:
                watch(module, method, after=lambda output, *args, **kwargs: hook(module, args, output))

    def stay_last() -> None:
        """Others may add hooks that edit the tensor, and the checkpoint is what the model goes on with."""
        if len(hooks) > 1:
            for hook_id in ids:
                hooks[hook_id] = hooks.pop(hook_id)

    return HookPlan([checkpoint], [install], before_forward=[stay_last])


def experts_per_token(config: object) -> int | None:
    """From a transformers config, in any of its spellings."""
    names = (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "moe_topk",
        "moe_top_k",
        "top_k_experts",
    )
    return next((count for name in names if type(count := getattr(config, name, None)) is int and count > 0), None)
