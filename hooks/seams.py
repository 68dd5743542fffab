"""Watches one method of one object, and leaves its arguments, result and exceptions alone."""

import functools
from collections.abc import Callable
from typing import Any

Watcher = Callable[..., object]


def watch(
    target: Any,
    method: str,
    *,
    before: Watcher | None = None,
    after: Watcher | None = None,
    failed: Watcher | None = None,
) -> None:
    """Calls `before(*args)`, then the method, then `after(result, *args)` or `failed(error)`."""
    own = vars(target).get(method)

    @functools.wraps(getattr(target, method))
    def watched(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(*args, **kwargs)
        # Looked up on each call, so that a later patch to the class still takes effect.
        call = own or getattr(type(target), method).__get__(target)
        try:
            result = call(*args, **kwargs)
        except Exception as error:
            if failed:
                failed(error)
            raise
        if after:
            after(result, *args, **kwargs)
        return result

    setattr(target, method, watched)
