"""The `deep` checkpoints of a decoder layer, found by its structure and not by its model's name."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import MoERunner

from ..tap.record import LOCAL, REPLICATED, Checkpoint
from ..tap.recorder import Recorder
from . import op
from .points import Points, Site

Pick = Callable[[Any], Tensor | None]
_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "moe")


def layout_between_blocks(layers: list[nn.Module]) -> str:
    """Some models leave a block's all-reduce to the next norm, and their blocks' edges hold partial sums."""
    modules = [module for layer in layers for module in layer.modules()]
    runners = [module for module in modules if isinstance(module, MoERunner)]
    reduced_by_runner = {module for runner in runners for module in runner.modules()}
    deferred = any(runner.moe_config.skip_final_all_reduce for runner in runners) or any(
        getattr(module, "reduce_results", True) is False for module in modules if module not in reduced_by_runner
    )
    return LOCAL if deferred else REPLICATED


def embedding(first_layer: nn.Module) -> Points:
    """Taken where it enters the first layer, so that scaling and media are in it."""
    return tap_module(first_layer, Checkpoint("embed"), entering=True)


def layer_points(site: Site, mixer: nn.Module | None, inner: Points, experts: Points, layout: str) -> Points:
    """`mixer` is the child that holds the layer's cache. `inner` are its family's checkpoints."""
    layer, at = site.module, partial(site.replicated, layout=layout)

    def around(block: nn.Module, name: str, within: Points) -> Points:
        entering = tap_module(block, at(f"{name}.in"), entering=True)
        return Points.of(entering, within, tap_module(block, at(f"{name}.out")))

    found = Points.of(inner if mixer is None else around(mixer, "attn", inner))
    if (mlp := _find_mlp(layer, mixer)) is not None:
        found.extend(around(mlp, "mlp", experts))
    elif any(_has_matrices(child) for child in layer.children() if child is not mixer):  # some layers are all mixer
        found.extend(Points.of(experts, site.lacks("mlp", f"no single MLP block was found in {type(layer).__name__}")))
    found.extend(tap_module(layer, at("resid"), pick=_first_activation if _adds_last(layer) else _residual))
    return found


def _find_mlp(layer: nn.Module, mixer: nn.Module | None) -> nn.Module | None:
    blocks = {
        name: child
        for name, child in layer.named_children()
        if child is not mixer and any(child.children()) and _has_matrices(child)
    }
    named = [blocks[name] for name in _MLP_NAMES if name in blocks] or list(blocks.values())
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


def _first_activation(values: Any) -> Tensor | None:
    candidates = values if isinstance(values, tuple | list) else (values,)
    return next((v for v in candidates if isinstance(v, Tensor) and v.is_floating_point() and v.dim() > 1), None)


def _residual(output: Any) -> Tensor | None:
    """Native layers return the stream in two parts, for the next fused norm to add."""
    match output:
        case (Tensor() as hidden, Tensor() as residual) if hidden.shape == residual.shape:
            return hidden + residual
    return _first_activation(output)


def tap_module(
    module: nn.Module, checkpoint: Checkpoint, *, entering: bool = False, pick: Pick = _first_activation
) -> Points:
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

    def stay_last() -> None:
        """Others may add hooks that edit the tensor, and the checkpoint is what the model goes on with."""
        if len(hooks) > 1:
            for hook_id in ids:
                hooks[hook_id] = hooks.pop(hook_id)

    return Points([checkpoint], [install], before_forward=[stay_last])
