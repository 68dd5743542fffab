"""Wraps one method of one object."""

import functools
from collections.abc import Callable
from typing import Any

Watcher = Callable[..., object]
Undo = Callable[[], None]


def wrap(target: Any, method: str, around: Callable[..., Any]) -> Undo:
    """Makes `target.method(*args)` call `around(original, *args)`, until the result is called."""
    own = vars(target).get(method)

    @functools.wraps(getattr(target, method))
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # Looked up on each call, so that a later patch to the class still takes effect.
        return around(own or getattr(type(target), method).__get__(target), *args, **kwargs)

    setattr(target, method, wrapped)
    return lambda: delattr(target, method) if own is None else setattr(target, method, own)


def watch(
    target: Any,
    method: str,
    *,
    before: Watcher | None = None,
    after: Watcher | None = None,
    failed: Watcher | None = None,
) -> Undo:
    """Calls `before(*args)`, then the method, then `after(result, *args)` or `failed(error)`.

    The method's arguments, result and exceptions are left alone.
    """

    def watched(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if before:
            before(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            if failed:
                failed(error)
            raise
        if after:
            after(result, *args, **kwargs)
        return result

    return wrap(target, method, watched)
