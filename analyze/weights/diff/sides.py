"""Finds the model within each of two files, and the names that its tensors have there."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import product, takewhile

from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import INSERTED, is_discarded
from tapreport.analyze.weights.quantized.parts import QuantizedWeight
from tapreport.analyze.weights.roles import WRAPPERS, container, training_state
from tapreport.analyze.weights.tensor import Tensor

from .renames import Renames
from .spellings import common_name, text_model_name

MEGATRON_LAYOUT = "Megatron's layout"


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
    layout: str = ""  # a trainer's own names and order, as opposed to Hugging Face's
    quantized: dict[str, QuantizedWeight] = field(default_factory=dict)  # those that the other side has as floats
    zero_centered: set[str] = field(default_factory=set)  # norms that may be stored as w, where Hugging Face has 1+w
    leftovers: set[str] = field(default_factory=set)  # wrappers that were taken off its names

    @classmethod
    def of(cls, label: str, weights: Weights) -> "WeightsSide":
        state = training_state(weights.tensors)
        side = cls(label, weights, {name: t for name, t in weights.tensors.items() if name not in state}, sorted(state))
        side.leftovers = {match[0] for match in map(INSERTED.search, side.tensors) if match}
        side.rename(lambda name: INSERTED.sub("", name))
        return side

    @property
    def is_megatron(self) -> bool:
        return self.layout == MEGATRON_LAYOUT

    def leave_unmapped(self, name: str, why: str) -> None:
        if not is_discarded(name, self.tensors[name]):
            self.unmapped[name] = why

    def rename(self, new_name: Callable[[str], str]) -> None:
        """A tensor keeps its name where the new one is taken, so none is lost."""
        renamed: dict[str, Tensor] = {}
        for name, tensor in self.tensors.items():
            new = new_name(name)
            renamed[name if new in renamed or (new in self.tensors and new_name(new) == new) else new] = tensor
        if len(renamed) == len(self.tensors):
            self.tensors = renamed


def unwrap(a: WeightsSide, b: WeightsSide, renames: Renames) -> None:
    """Takes off the prefixes that leave the most names in common. One side may lose a prefix of any name."""

    spelled = cache(lambda name: common_name(renames(name)))

    def choices(side: WeightsSide, prefixes: list[str]) -> list[tuple[str, set[str]]]:
        names = [name for name in side.tensors if not re.search(r"\.experts\.[1-9]", name)]  # the first will do
        return [(prefix, {spelled(name.removeprefix(prefix)) for name in names}) for prefix in prefixes]

    known_a, known_b = (choices(side, _prefixes(side)) for side in (a, b))
    other_a, other_b = (choices(side, _attributes(side)) for side in (a, b))
    pairs = [*product(known_a, known_b), *product(other_a, known_b), *product(known_a, other_b)]
    best = max(pairs, key=lambda choice: len(choice[0][1] & choice[1][1]))
    for side, (prefix, _) in zip((a, b), best, strict=True):
        strip(side, prefix)


def unwrap_hugging_face(side: WeightsSide) -> None:
    """Takes off the prefix that leaves the most names under `model.layers`."""

    def layers(prefix: str) -> int:
        return sum(text_model_name(name.removeprefix(prefix)).startswith("model.layers.") for name in side.tensors)

    strip(side, max(_prefixes(side) + _attributes(side), key=layers))


def strip(side: WeightsSide, prefix: str) -> None:
    held_in = max((held for held in _containers(side) if prefix.startswith(held)), key=len, default="")
    side.leftovers |= {prefix} if prefix.startswith(("module.", "base_model.model.")) else set()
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


def _attributes(side: WeightsSide) -> list[str]:
    """What most names start with: a base model's `transformer.`, or the attribute of a Lightning module."""
    found = Counter[str]()
    for name in side.tensors:
        parts = list(takewhile(lambda part: not part.isdecimal(), name.split(".")[:7]))
        found.update(".".join(parts[:length]) + "." for length in range(1, len(parts)))
    most = [prefix for prefix, names in found.items() if 2 * names > len(side.tensors)]
    return sorted(set(most) - set(_prefixes(side)), key=len)


def _leading_wrappers(held: str, names: Iterable[str]) -> set[str]:
    chains = {tuple(takewhile(WRAPPERS.__contains__, name[len(held) :].split(".")[:-1])) for name in names}
    return {held + ".".join(chain[:length]) + "." for chain in chains for length in range(1, len(chain) + 1)}
