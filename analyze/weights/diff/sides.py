"""Finds the model within each of two files, and the names that its tensors have there."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import INSERTED
from tapreport.analyze.weights.roles import WRAPPERS, container, training_state
from tapreport.analyze.weights.tensor import Tensor

from .renames import Renames

_LANGUAGE_MODEL = re.compile(
    r"^(model\.language_model\.(model\.)?|language_model\.model\.)|^language_model\.(?=lm_head)"
)


@dataclass
class WeightsSide:
    label: str
    weights: Weights
    tensors: dict[str, Tensor]  # by the name that is matched and reported
    state: list[str]  # optimizer and progress state
    outside: set[str] = field(default_factory=set)  # beside the model: a teacher, an average
    unmapped: dict[str, str] = field(default_factory=dict)  # and why
    # For a converted tensor, what a known mistake in converting would give.
    naive: dict[str, Tensor] = field(default_factory=dict)
    is_megatron: bool = False

    @classmethod
    def of(cls, label: str, weights: Weights) -> "WeightsSide":
        state = training_state(weights.tensors)
        side = cls(label, weights, {name: t for name, t in weights.tensors.items() if name not in state}, sorted(state))
        side.rename(lambda name: INSERTED.sub("", name))
        return side

    def rename(self, new_name: Callable[[str], str]) -> None:
        """A tensor keeps its name where the new one is taken, so none is lost."""
        renamed: dict[str, Tensor] = {}
        for name, tensor in self.tensors.items():
            new = new_name(name)
            renamed[name if new in renamed or (new in self.tensors and new_name(new) == new) else new] = tensor
        if len(renamed) == len(self.tensors):
            self.tensors = renamed


def text_model_name(name: str) -> str:
    """The name that a multimodal model's tensor has in its language model alone."""
    return _LANGUAGE_MODEL.sub(lambda match: "model." if match[1] else "", name)


def unwrap(a: WeightsSide, b: WeightsSide, renames: Renames) -> None:
    """Takes off the prefixes that leave the most names in common."""

    def spellings(side: WeightsSide, prefix: str) -> set[str]:
        names = [name.removeprefix(prefix) for name in side.tensors]
        return {*map(text_model_name, names), *map(renames, names)}

    choices = [[(prefix, spellings(side, prefix)) for prefix in _prefixes(side)] for side in (a, b)]
    best = max(itertools.product(*choices), key=lambda choice: len(choice[0][1] & choice[1][1]))
    for side, (prefix, _) in zip((a, b), best, strict=True):
        strip(side, prefix)


def unwrap_hugging_face(side: WeightsSide) -> None:
    """Takes off the prefix that leaves the most names under `model.layers`."""

    def layers(prefix: str) -> int:
        return sum(text_model_name(name.removeprefix(prefix)).startswith("model.layers.") for name in side.tensors)

    strip(side, max(_prefixes(side), key=layers))


def strip(side: WeightsSide, prefix: str) -> None:
    held_in = max((held for held in _containers(side) if prefix.startswith(held)), key=len, default="")
    side.outside = {name for name in side.tensors if not name.startswith((held_in, "lm_head."))}
    side.rename(lambda name: name.removeprefix(prefix if name.startswith(prefix) else held_in))


def _containers(side: WeightsSide) -> set[str]:
    held = {container(tensor) for tensor in side.tensors.values()}
    tops = {tensor.path[0] if len(tensor.path) > 1 else "" for tensor in side.tensors.values()}
    return held | ({f"{top}." for top in tops if top} if len(tops) == 1 else set())


def _prefixes(side: WeightsSide) -> list[str]:
    """Best first, for when they match equally: real containers, then the least taken off."""
    containers = _containers(side) - {""}
    found = {"", *containers}
    for held in {"", *containers}:
        found |= _leading_wrappers(held, (name for name in side.tensors if name.startswith(held)))

    def rank(prefix: str) -> tuple[bool, int, int, str]:
        top = prefix.partition(".")[0]
        return prefix not in containers, WRAPPERS.index(top) if top in WRAPPERS else -1, len(prefix), prefix

    return sorted(found, key=rank)[:16]


def _leading_wrappers(held: str, names: Iterable[str]) -> set[str]:
    chains = {tuple(itertools.takewhile(WRAPPERS.__contains__, name[len(held) :].split(".")[:-1])) for name in names}
    return {held + ".".join(chain[:length]) + "." for chain in chains for length in range(1, len(chain) + 1)}
