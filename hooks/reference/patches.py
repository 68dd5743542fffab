"""Changes to other people's objects that are undone when a recording ends."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def wrap(undo: ExitStack, target: Any, method: str, around: Callable[..., Any]) -> None:
    """Until `undo` closes, `target.method(*args)` is `around(original, *args)`."""
    own, original = vars(target).get(method), getattr(target, method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(target, method, wrapped)
    undo.callback(lambda: delattr(target, method) if own is None else setattr(target, method, own))
