"""How a hook inside the model takes a checkpoint: through an op that compilers keep and graphs capture.

The op launches the same kernel whatever the step. A device tensor, set before each step, chooses the rows.
"""

from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from tapreport.tap.recorder import Recorder

P = ParamSpec("P")

_recorder: Recorder | None = None
# The op claims to write to this. Otherwise a compiler would drop it, as it returns nothing.
_token = torch.zeros(1, device="cpu")


def prepare(device: torch.device) -> None:
    """Before the model is traced. Graphs hold the token's address, so it is never replaced on its device."""
    global _token
    if _token.device != device:
        _token = torch.zeros(1, device=device)


def direct_to(recorder: Recorder | None) -> None:
    """One process may hold several engines, which take turns."""
    global _recorder
    _recorder = recorder


def take(name: str, tensor: Tensor) -> None:
    """Fingerprints [tokens, ...] or [1, tokens, ...] as checkpoint `name`. It never raises."""
    torch.ops.tapreport.take.default(tensor, _token, name)


def guarded(lost: str, hook: Callable[P, object]) -> Callable[P, None]:
    """`hook`, whose errors become `err` records. Unlike `Recorder.guarded`, it can be traced and always runs."""

    def attempt(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            hook(*args, **kwargs)
        except Exception as error:
            if _recorder is not None and not torch.compiler.is_compiling():
                _recorder.record_error(lost, error)

    return attempt


def _take(tensor: Tensor, token: Tensor, name: str) -> None:
    if _recorder is not None:
        try:
            _recorder.record_checkpoint(name, tensor)
        except Exception as error:
            _recorder.record_error("a checkpoint", error)


# Not `custom_op`, whose wrappers cost more than the kernel does.
_library: Any = torch.library.Library("tapreport", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("take(Tensor tensor, Tensor(a!) token, str name) -> ()")
_library.impl("take", _take, "CompositeExplicitAutograd")
torch.library.register_fake("tapreport::take", lambda tensor, token, name: None, lib=_library)
