"""A model as its config would describe it: one name and shape for each weight, however it is wrapped or quantized."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from tapreport.analyze.weights.config import ModelConfig
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import INSERTED, is_discarded, is_other_modality
from tapreport.analyze.weights.quantized.parts import QuantizedWeight
from tapreport.analyze.weights.quantized.scheme import Scheme
from tapreport.analyze.weights.roles import container, training_state
from tapreport.analyze.weights.tiles import Index

Shapes = dict[str, Index | None]  # None where the shape says nothing of the model

LORA = re.compile(r"\.lora_\w+(\.|$)")
_PEFT_NAMES = re.compile(r"^base_model\.model\.|(?<=\.)base_layer\.")
_IN_STACK = re.compile(r"(?P<stack>([^.\d][^.]*\.)*(layers?|h|blocks?))\.(?P<number>\d{1,6})\.(?P<rest>.+)")
_LANGUAGE_MODEL = re.compile(r"(^|\.)(language_model|text_model|llm)\.|^(thinker\.)?model\.layers$")
_SIDE_COUNTS = {
    "encoder": ("encoder_layers", "num_encoder_layers", "num_layers"),
    "decoder": ("decoder_layers", "num_decoder_layers", "num_layers"),
}


@dataclass
class Stack:
    """A list of layers."""

    name: str
    layers: dict[int, Shapes] = field(default_factory=dict)
    config: ModelConfig = field(default_factory=ModelConfig)
    count_key: str = ""  # the setting that counts its layers
    is_main: bool = False  # whether it is the one list that the config's sizes describe

    @property
    def count(self) -> int:
        is_staged = "depths" in self.config.text  # each entry is then a stage, with its own number of blocks
        return 0 if is_staged else self.config.size(self.count_key) or 0

    @property
    def is_usual(self) -> bool:
        """Whether it reads tokens or images. Other models use the same names more freely."""
        is_nested = self.config.text is not self.config.values
        return is_nested or any(key in self.config.text for key in ("vocab_size", "image_size", "patch_size"))

    @property
    def counted(self) -> dict[int, Shapes]:
        """Without the layers for multi-token prediction."""
        return {number: layer for number, layer in sorted(self.layers.items()) if number < self.count}


@dataclass
class Outline:
    weights: Weights
    shapes: Shapes
    is_export: bool  # a loader reads its names as they are

    @property
    def config(self) -> ModelConfig:
        return self.weights.config

    @cached_property
    def outside(self) -> Shapes:
        """What is in no layer."""
        return {name: shape for name, shape in self.shapes.items() if not _IN_STACK.fullmatch(name)}

    @cached_property
    def all_stacks(self) -> list[Stack]:
        found: dict[str, Stack] = {}
        for name, shape in self.shapes.items():
            if match := _IN_STACK.fullmatch(name):
                stack = found.setdefault(match["stack"], Stack(match["stack"]))
                stack.layers.setdefault(int(match["number"]), {})[match["rest"]] = shape
        _find_counts(list(found.values()), self.config)
        return list(found.values())

    @property
    def stacks(self) -> list[Stack]:
        """Those whose layers the config counts."""
        return [stack for stack in self.all_stacks if stack.count]

    @property
    def main(self) -> Stack | None:
        return next((stack for stack in self.stacks if stack.is_main), None)


def outline_of(
    weights: Weights, quantized: dict[str, QuantizedWeight], scheme: Scheme | None, prefix: str, is_export: bool
) -> Outline:
    """`prefix` is taken off the names."""
    owners = {key: weight for weight in quantized.values() for key in weight.keys}
    state = training_state(weights.tensors)
    # Other methods pack the weights of linear layers in ways of their own.
    is_packed = scheme is not None and not scheme.packings
    shapes: Shapes = {}
    for name, tensor in weights.tensors.items():
        if name in state or is_discarded(name, tensor) or LORA.search(name):
            continue
        if weights.is_sliced and not name.startswith(prefix):
            continue
        shape = None if tensor.unreadable or not tensor.elements else tensor.shape
        if weight := owners.get(name):
            name, shape = weight.name, weight.shape(scheme.bits if scheme else None)
        if weights.is_sliced or (is_packed and _IN_STACK.fullmatch(name) and (weight or "norm" not in name)):
            shape = None
        name = INSERTED.sub("", name.removeprefix(container(tensor))).removeprefix(prefix)
        shapes[_PEFT_NAMES.sub("", name)] = shape
    return Outline(weights, shapes, is_export)


def _find_counts(stacks: list[Stack], config: ModelConfig) -> None:
    """Says which setting counts which list, where that is plain."""
    vision = [stack for stack in stacks if re.search("vis(ion|ual)", stack.name)]
    settings = config.values.get("vision_config")
    if len(vision) == 1 and isinstance(settings, dict) and "hidden_size" in settings:
        vision[0].config = ModelConfig(settings, config.file)
        vision[0].count_key = "num_hidden_layers" if "num_hidden_layers" in settings else "depth"
    text = [stack for stack in stacks if not is_other_modality(stack.name) and "mtp" not in stack.name]
    if config.text.get("is_encoder_decoder") or "decoder_layers" in config.text:
        for side, keys in _SIDE_COUNTS.items():
            own = [stack for stack in text if re.fullmatch(rf"(\w+\.)?{side}\.\w+", stack.name)]
            if len(own) == 1 and config.size("vocab_size"):
                own[0].config, own[0].count_key = config, next(filter(config.text.get, keys), "")
        return
    if len(text) > 1 or config.text is not config.values:
        text = [stack for stack in text if _LANGUAGE_MODEL.search(stack.name)]
    if len(text) == 1 and (
        config.size("hidden_size") or config.size("vocab_size") or _LANGUAGE_MODEL.search(text[0].name)
    ):
        text[0].config, text[0].count_key, text[0].is_main = config, config.spelling("num_hidden_layers"), True
