"""A transformers model's checkpoints, with the names and layouts that they have in vLLM."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tapreport.hooks.common.decoder_layer import first_activation
from tapreport.hooks.common.patch import wrap
from tapreport.tap.format.records import Checkpoint, Uncovered
from tapreport.tap.settings import Level

from .anatomy import Anatomy, Layer

# Given a checkpoint's name, and a function that makes its [batch, tokens, ...] tensor or None.
Take = Callable[[str, Callable[[], Tensor | None]], None]
Pick = Callable[[Any], Tensor | None]

FINAL = Checkpoint("final")
LOGITS = Checkpoint("logits", masked=True)


class ModelHooks:
    """Hooks the model until `undo` closes."""

    def __init__(self, anatomy: Anatomy, level: Level, take: Take, undo: ExitStack) -> None:
        self._config, self._level, self._take, self._undo = anatomy.config, level, take, undo
        self.checkpoints: list[Checkpoint] = []
        self.uncovered: list[Uncovered] = []
        self._attending: dict[nn.Module, int] = {}
        self._tokens = 0
        self._appends = True
        if level == "deep":
            self._hook(anatomy.layers[0].module, Checkpoint("embed"), _embedding, entering=True)
        for layer in anatomy.layers:
            self._layer(layer)
        self.checkpoints += [FINAL, LOGITS]
        self._watch_attention()

    def begin(self, tokens: int, cache: Any) -> None:
        """A cache of fixed size does not keep the newest keys at its end."""
        self._tokens, self._appends = tokens, not getattr(cache, "is_compileable", False)

    def _layer(self, layer: Layer) -> None:
        def at(part: str, **declared: Any) -> Checkpoint:
            return Checkpoint(f"L{layer.index}.{part}", layer.index, **declared)

        self._edge(layer.mixer, at("attn.in"), entering=True)
        if not layer.attends:
            why = "transformers shows no cache row or op of this layer"
            self.uncovered.append(Uncovered(f"L{layer.index}", why, layer.index))
        elif layer.latent:
            self._watch_latent(layer.mixer, at("kv"))
            if self._level != "light" and (projection := getattr(layer.mixer, "o_proj", None)) is not None:
                self._hook(projection, at("mla.out"), first_activation, entering=True)
        else:
            self._attending[layer.mixer] = layer.index
            heads = getattr(self._config, "num_attention_heads", None)
            kv_heads = getattr(self._config, "num_key_value_heads", None) or heads
            parts = {"attn.q": heads, "attn.k": kv_heads, "attn.v": kv_heads, "kv": kv_heads, "attn.heads": heads}
            self.checkpoints += [at(p, heads=n) for p, n in parts.items() if p == "kv" or self._level != "light"]
        self._edge(layer.mixer, at("attn.out"))
        self._edge(layer.mlp, at("mlp.in"), entering=True)
        if layer.router is not None and self._level != "light":
            self._hook(layer.router, at("moe.router"), _router_logits)
            self._hook(layer.router, at("moe.route", discrete=True), _route)
        self._edge(layer.mlp, at("mlp.out"))
        self._edge(layer.module, at("resid"))

    def _edge(self, module: Any, checkpoint: Checkpoint, *, entering: bool = False) -> None:
        if self._level == "deep" and module is not None:
            self._hook(module, checkpoint, first_activation, entering)

    def _hook(self, module: Any, checkpoint: Checkpoint, pick: Pick, entering: bool = False) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...], last: Any) -> None:
            # `last` is the keyword arguments on the way in, and the output on the way out.
            values = (last.get("hidden_states"), *args) if entering else last
            self._take(checkpoint.name, partial(pick, values))

        self.checkpoints.append(checkpoint)
        register = partial(module.register_forward_pre_hook, with_kwargs=True)
        self._undo.enter_context(register(hook) if entering else module.register_forward_hook(hook))

    def _newest(self, by_head: Tensor) -> Tensor | None:
        """[batch, heads, past and new tokens, head] as [batch, new tokens, heads, head]."""
        return by_head[:, :, -self._tokens :].transpose(1, 2) if self._appends else None

    def _watch_attention(self) -> None:
        """Every attention module asks this registry for its kernel, and hands that q, k and v after RoPE."""
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        if hasattr(ALL_ATTENTION_FUNCTIONS, "get_interface"):
            around = lambda find, *args, **kwargs: partial(self._attend, find(*args, **kwargs))  # noqa: E731
            self._undo.callback(wrap(ALL_ATTENTION_FUNCTIONS, "get_interface", around))

    def _attend(self, kernel: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = kernel(module, *args, **kwargs)
        if (index := self._attending.get(module)) is not None:
            self._take(f"L{index}.kv", lambda: self._joined(args[1], args[2]))
            if self._level != "light":
                self._take(f"L{index}.attn.q", lambda: args[0].transpose(1, 2))
                self._take(f"L{index}.attn.k", lambda: self._newest(args[1]))
                self._take(f"L{index}.attn.v", lambda: self._newest(args[2]))
                self._take(f"L{index}.attn.heads", lambda: result[0])
        return result

    def _joined(self, *parts: Tensor) -> Tensor | None:
        return self._newest(torch.cat([part[:, :, -self._tokens :] for part in parts], -1))

    def _watch_latent(self, mixer: Any, checkpoint: Checkpoint) -> None:
        always = hasattr(inspect.getmodule(type(mixer)), "apply_rotary_pos_emb_interleave")  # as in DeepSeek-V3.2
        interleaved = getattr(self._config, "rope_interleave", always)

        def row(latent: Tensor, rotated: Tensor) -> Tensor | None:
            if interleaved:  # transformers sorts the pairs into halves; vLLM does not
                rotated = torch.stack(rotated.chunk(2, -1), -1).flatten(-2)
            return self._joined(latent, rotated)

        def expand(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._take(checkpoint.name, lambda: row(*args, *kwargs.values()))
            return original(*args, **kwargs)

        if hasattr(mixer, "expand_kv"):
            self.checkpoints.append(checkpoint)
            self._undo.callback(wrap(mixer, "expand_kv", expand))
        else:
            self.uncovered.append(Uncovered(checkpoint.name, "this MLA layer hides its latent", checkpoint.layer))


def _embedding(values: Any) -> Tensor | None:
    """With hyper-connections, each of the first layer's streams is a copy of it."""
    hidden = first_activation(values)
    return hidden[:, :, 0] if hidden is not None and hidden.dim() == 4 and hidden.shape[2] < hidden.shape[3] else hidden


def _router_logits(output: Any) -> Tensor | None:
    """A router returns its logits alone, or with the chosen experts' weights and ids, which are narrower."""
    tensors = output if isinstance(output, tuple) else (output,)
    floats = [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point()]
    return max(floats, key=lambda tensor: tensor.shape[-1], default=None)


def _route(output: Any) -> Tensor | None:
    tensors = output if isinstance(output, tuple) else ()
    ids = next((t for t in tensors if isinstance(t, Tensor) and t.dim() == 2 and not t.is_floating_point()), None)
    return None if ids is None else ids.sort(-1).values.int()
