"""Users' own checkpoints. They are kept in a variable, which reaches workers however these are started."""

import os
import re
from collections.abc import Mapping

import msgspec

from tapreport.tap.settings import SettingError

VARIABLE = "VLLM_TAP_CHECKPOINTS"
_LAYOUTS = ("local", "replicated", "sharded")
_PATH = re.compile(r"\w{1,64}(\.\w{1,64}){0,15}", re.ASCII)
_EXAMPLE = '[{"name": "mlp.act", "module": "mlp.act_fn", "after": "mlp.in"}]'

_frozen = False  # whether this process has hooked a model


class CustomCheckpoint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The arguments of `add_checkpoint`."""

    name: str
    module: str
    after: str
    layout: str = "local"
    entering: bool = False

    def __post_init__(self) -> None:
        for what, example in {"name": "mlp.act", "module": "mlp.act_fn", "after": "mlp.in"}.items():
            value = getattr(self, what)
            if (
                not isinstance(value, str)
                or not _PATH.fullmatch(value)
                or re.match(r"(L\d+|(model\.)?layers)\.", value)
            ):
                given = repr(value)[:80] if isinstance(value, str) else f"a {type(value).__name__}"
                raise ValueError(f"{what} must be dotted words without the layer, such as {example!r}, not {given}")
        if self.layout not in _LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(_LAYOUTS)}, not {self.layout!r}")
        if not isinstance(self.entering, bool):
            raise ValueError(f"entering must be true or false, not {self.entering!r}")


def add_checkpoint(name: str, module: str, *, after: str, layout: str = "local", entering: bool = False) -> None:
    """With `VLLM_TAP=deep`, records `L<n>.<name>` in each decoder layer that has `module`.

    Call it before the model loads. With the tap off, it has no effect on the server.

    Args:
        name: The checkpoint's name without its layer, such as `mlp.act`.
        module: A module's path in the layer, such as `mlp.act_fn`. Its output, [tokens, ...], is recorded.
        after: The checkpoint that comes just before it in the forward pass, such as `mlp.in`.
        layout: Across tensor-parallel ranks, `replicated` if the rows are the same, `sharded` if they join in rank
            order to make the whole row, and otherwise `local`.
        entering: Record the module's input.

    Raises:
        ValueError: An argument is malformed, or the name was added before with other arguments.
        RuntimeError: This process has already hooked a model.
    """
    custom_checkpoints = read_custom_checkpoints(os.environ)
    if (custom := CustomCheckpoint(name, module, after, layout, entering)) in custom_checkpoints:
        return  # vLLM runs a plugin in each process, and workers inherit the variable
    if _frozen:
        raise RuntimeError(f"it is too late to add the checkpoint {name!r}: call add_checkpoint before the model loads")
    os.environ[VARIABLE] = msgspec.json.encode(_distinct([*custom_checkpoints, custom])).decode()


def read_custom_checkpoints(environ: Mapping[str, str]) -> list[CustomCheckpoint]:
    text = environ.get(VARIABLE, "").strip() or "[]"
    try:
        entries = msgspec.json.decode(text, type=list[CustomCheckpoint] | CustomCheckpoint)
        return _distinct(entries if isinstance(entries, list) else [entries])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise SettingError(f"{VARIABLE} is not valid ({error}): use JSON such as {_EXAMPLE}") from None


def freeze(environ: Mapping[str, str]) -> list[CustomCheckpoint]:
    """Reads them as a model is hooked. Its table of checkpoints cannot grow afterwards."""
    global _frozen
    _frozen = True
    return read_custom_checkpoints(environ)


def _distinct(custom_checkpoints: list[CustomCheckpoint]) -> list[CustomCheckpoint]:
    by_name: dict[str, CustomCheckpoint] = {}
    for custom in custom_checkpoints:
        if by_name.setdefault(custom.name, custom) != custom:
            raise ValueError(f"the checkpoint {custom.name!r} is given twice, with different arguments")
    return list(by_name.values())
