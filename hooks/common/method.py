"""Takes checkpoints from the arguments and the result of a method inside the model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tapreport.tap.format.records import Checkpoint, Uncovered

from . import op
from .patch import watch
from .points import HookPlan

# An argument's name, or a function whose parameters are named after the arguments that it needs, or `result`.
Pick = str | Callable[..., Tensor | None]


@dataclass(frozen=True)
class Method:
    """One method of one object. Where it lacks an argument, as in another vLLM, that checkpoint is uncovered."""

    target: Any
    name: str
    like: str | None = None  # the method that has its parameters, if it only passes them on

    def before(self, checkpoint: Checkpoint, pick: Pick) -> HookPlan:
        return self._tap(checkpoint, pick, after=False)

    def after(self, checkpoint: Checkpoint, pick: Pick) -> HookPlan:
        return self._tap(checkpoint, pick, after=True)

    def _tap(self, checkpoint: Checkpoint, pick: Pick, after: bool) -> HookPlan:
        needs = [pick] if isinstance(pick, str) else list(inspect.signature(pick).parameters)
        method = getattr(self.target, self.like or self.name, None)
        parameters = inspect.signature(method).parameters if method else {}
        order = ["result"] * after + list(parameters)
        if method is None or not set(needs) <= set(order):
            why = f"{type(self.target).__name__} has no {self.name} with the arguments that the tap knows"
            return HookPlan(uncovered=[Uncovered(checkpoint.name, why)])
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        places, name = [(need, order.index(need), defaults.get(need)) for need in needs], checkpoint.name

        def take(*args: Any, **kwargs: Any) -> None:
            values = [args[at] if at < len(args) else kwargs.get(need, default) for need, at, default in places]
            tensor = values[0] if isinstance(pick, str) else pick(*values)
            if tensor is not None:
                op.take(name, tensor)

        hook = {"after" if after else "before": op.guarded("an op's checkpoint", take)}
        return HookPlan([checkpoint], [lambda recorder: watch(self.target, self.name, **hook)])


def is_a(module: Any, *classes: str) -> bool:
    """By name: importing a model's file to ask would cost every other model its imports."""
    return any(base.__name__ in classes for base in type(module).__mro__)
