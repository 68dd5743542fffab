"""The `deep` checkpoints of a decoder layer, found by its structure and not by its model's name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import MoERunner

from ..tap.record import LOCAL, REPLICATED, Checkpoint, Uncovered
from ..tap.recorder import Recorder
from . import op
from .points import Points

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
    return _tap(first_layer, Checkpoint("embed"), entering=True)


def layer_points(layer: nn.Module, index: int, mixer: nn.Module | None, inner: Points, layout: str) -> Points:
    """`mixer` is the child that holds the layer's cache, and `inner` its family's checkpoints."""

    def at(part: str) -> Checkpoint:
        return Checkpoint(f"L{index}.{part}", index, layout)

    found = Points()
    if mixer is not None:
        found.extend(_tap(mixer, at("attn.in"), entering=True))
    found.extend(inner)
    if mixer is not None:
        found.extend(_tap(mixer, at("attn.out")))
    if (mlp := _find_mlp(layer, mixer)) is None:
        found.uncovered.append(Uncovered(at("mlp").name, f"no single MLP block was found in {type(layer).__name__}"))
    else:
        found.extend(_tap(mlp, at("mlp.in"), entering=True))
        found.extend(_router(mlp, at("moe.router")))
        found.extend(_tap(mlp, at("mlp.out")))
    found.extend(_tap(layer, at("resid"), pick=_residual))
    return found


def _find_mlp(layer: nn.Module, mixer: nn.Module | None) -> nn.Module | None:
    blocks = {
        name: child
        for name, child in layer.named_children()
        if child is not mixer and any(child.children()) and any(p.dim() > 1 for p in child.parameters())
    }
    named = [blocks[name] for name in _MLP_NAMES if name in blocks] or list(blocks.values())
    return named[0] if len(named) == 1 else None


def _router(mlp: nn.Module, checkpoint: Checkpoint) -> Points:
    runners = [module for module in mlp.modules() if isinstance(module, MoERunner)]
    if not runners:
        return Points()
    for gate in (runners[0].gate, getattr(mlp, "gate", None), getattr(mlp, "router", None)):
        if isinstance(gate, nn.Module):
            return _tap(gate, checkpoint)
    return Points(uncovered=[Uncovered(checkpoint.name, f"no router was found in {type(mlp).__name__}")])


def _first_activation(values: Any) -> Tensor | None:
    candidates = values if isinstance(values, tuple | list) else (values,)
    return next((v for v in candidates if isinstance(v, Tensor) and v.is_floating_point() and v.dim() > 1), None)


def _residual(output: Any) -> Tensor | None:
    """Native layers return the stream in two parts, for the next fused norm to add."""
    match output:
        case (Tensor() as hidden, Tensor() as residual) if hidden.shape == residual.shape:
            return hidden + residual
    return _first_activation(output)


def _tap(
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
