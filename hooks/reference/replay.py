"""Loads a reference model, and records token sequences on it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from tapreport.tap.settings import Level

from .device import device_of
from .session import Session
from .spans import Choice


class Unusable(Exception):
    """The model cannot be the reference. The message says why."""


@dataclass(frozen=True)
class Recipe:
    name: str
    device: str = "cpu"
    trust_remote_code: bool = False
    revision: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # of its config


def load(recipe: Recipe, dtype: str) -> Any:
    """Loaded for each dtype, because a cast would also round the buffers that transformers keeps in float32."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    origin = {"revision": recipe.revision, "trust_remote_code": recipe.trust_remote_code}
    try:
        if recipe.device != "auto":
            torch.empty(0, device=recipe.device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Unusable(f"--device {recipe.device} cannot be used: {_first_line(error)}") from None
    try:
        config = transformers.AutoConfig.from_pretrained(recipe.name, **origin, **recipe.overrides)
        options: dict[str, Any] = {"device_map": "auto"} if recipe.device == "auto" else {}
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):  # which the default kernel ignores
            options["attn_implementation"] = "eager"
        model, loaded = _auto_class(config).from_pretrained(
            recipe.name, config=config, dtype=getattr(torch, dtype), output_loading_info=True, **origin, **options
        )
        model = model if recipe.device == "auto" else model.to(recipe.device)
    except Exception as error:  # transformers raises many kinds
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise MemoryError(f"loading {recipe.name} in {dtype}") from None
        if "trust_remote_code" in str(error) and not recipe.trust_remote_code:
            raise Unusable(f"{recipe.name} needs its own code: read it, then pass --trust-remote-code") from None
        advice = "Name its folder or its hub id with --model"
        raise Unusable(f"transformers cannot load {recipe.name}: {_first_line(error)} {advice}") from None
    if missing := sorted(loaded["missing_keys"]):  # they would be random, and the engine would get the blame
        raise Unusable(f"{recipe.name} lacks {len(missing)} of the weights that transformers needs, as {missing[0]}")
    return model.eval()


def replay(
    model: Any, sequences: Sequence[tuple[list[int], Choice]], folder: Path, level: Level, done: Callable[[int], object]
) -> None:
    """One pass for each sequence, with no cache and no padding. `done` is told how many tokens each had."""
    embeddings = model.get_input_embeddings().weight
    if strays := [token for tokens, _ in sequences for token in tokens if not 0 <= token < len(embeddings)]:
        raise Unusable(f"the run has token {strays[0]}, and this model has {len(embeddings)} tokens: check --model")
    device = device_of(model.get_input_embeddings())
    keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
    with ExitStack() as undo, torch.inference_mode(), _WideProducts():
        try:
            session = Session(model, folder, level, max(len(choice.rows) for _, choice in sequences), undo)
        except ValueError as error:
            raise Unusable(str(error)) from None
        for tokens, session.choice in sequences:
            wanted = session.choice.with_logits.tolist() or [len(tokens) - 1]
            options = {"logits_to_keep": torch.tensor(wanted)} if keeps_logits else {}
            model(input_ids=torch.tensor([tokens], device=device), use_cache=False, **options)
            done(len(tokens))


class _WideProducts(TorchFunctionMode):
    """Multiplies 16-bit matrices in float32 and rounds once, as GPUs do. Most CPUs are far slower in 16 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        products = linear, torch.addmm, torch._grouped_mm
        if func in products and args[0].is_cpu and args[0].itemsize == args[1].itemsize == 2:
            options = {name: value for name, value in (kwargs or {}).items() if value is not None}
            if func is not torch._grouped_mm and not options:
                return func(*(None if arg is None else arg.float() for arg in args)).to(args[0].dtype)
            if options.keys() == {"offs"} and (args[0].ndim, args[1].ndim) == (2, 3):
                return _by_expert(args[0], args[1], options["offs"].tolist())
        return func(*args, **kwargs or {})


def _by_expert(rows: Tensor, weights: Tensor, ends: list[int]) -> Tensor:
    """Only one expert at a time is held in float32."""
    result = rows.new_zeros(len(rows), weights.shape[2])
    for weight, start, end in zip(weights, [0, *ends], ends, strict=False):
        if end > start:
            result[start:end] = rows[start:end].float() @ weight.float()
    return result


def _auto_class(config: Any) -> Any:
    """A bare decoder, with no logits, is the last resort."""
    remote = getattr(config, "auto_map", None) or {}
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModel


def _first_line(error: Exception) -> str:
    return f"{str(error).strip().partition(chr(10))[0].rstrip('.') or type(error).__name__}."
