"""Tells a model's weights from the training state that is saved beside them."""

import itertools
import re

from .tensor import Tensor

# Keys that hold a model. With several, the earliest here is taken.
WRAPPERS = ("student_state_dict", "state_dict", "model_state_dict", "model_state", "model", "module", "app", "state")
_OUTER = r"((app|state|state_dict|chained_\d+)\.)*"
_OPTIMIZER = re.compile(_OUTER + r"((\w+_)?optim(i[sz]ers?)?(_\w+|\d+)?|opt\.state|opt_state(_dict)?)\.", re.IGNORECASE)
_PROGRESS = re.compile(
    _OUTER + r"(\w+_)?(schedulers?|scaler|rng|random|progress|train(er|ing)?|data_?loader|loops|callbacks|"
    r"step|epoch|iteration|loss|metric)s?(_states?)?(_dict)?(\.|$)"
)


def is_optimizer_state(tensor: Tensor) -> bool:
    return bool(_OPTIMIZER.match(tensor.name))


def container(tensor: Tensor) -> str:
    """The wrappers that it is nested in, as a prefix of its name."""
    return "".join(f"{key}." for key in itertools.takewhile(WRAPPERS.__contains__, tensor.path[:-1]))


def training_state(tensors: dict[str, Tensor]) -> set[str]:
    """The names of optimizer and progress state."""
    wrapped = any(map(container, tensors.values()))
    return {
        name
        for name, tensor in tensors.items()
        if is_optimizer_state(tensor)
        or (_PROGRESS.match(name) and not name.endswith((".weight", ".bias")))
        or (wrapped and len(tensor.path) == 1 and not tensor.words and "." not in name)
    }


def parameter_total(tensors: dict[str, Tensor]) -> int:
    """The elements of the weights, with aliases counted once."""
    state = training_state(tensors)
    sizes = {tensor.storage or name: tensor.elements for name, tensor in tensors.items() if name not in state}
    return sum(sizes.values())
