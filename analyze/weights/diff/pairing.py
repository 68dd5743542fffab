"""Decides which tensor of A is compared with which of B, and what to say of the rest."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.weights.findings import fault, note
from tapreport.analyze.weights.inventory import LOST, Weights
from tapreport.analyze.weights.names import is_discarded, is_other_modality
from tapreport.analyze.weights.quantized.scheme import Scheme, read_scheme
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.views import narrowed

from .experts import unfuse_experts
from .llama import llama_prefix, translate_llama
from .megatron import Translation, recognize
from .quantization import QuantizedPair, merge_quantized
from .renames import Renames
from .sides import WeightsSide, unwrap, unwrap_hugging_face
from .spellings import common_name, text_model_name
from .vocabulary import is_untied, real_rows, tied_stand_in, ties_head


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    a: Tensor
    b: Tensor
    remark: str = ""
    naive: tuple[Tensor, Tensor] | None = None  # a and b, had their rows been copied in the order that they were in
    layout: str = ""  # of the side that was translated
    zero_centered: str | None = None  # the side that may store w where the other has 1+w


@dataclass(frozen=True)
class NotCompared:
    tensor: str
    side: str
    reason: str


@dataclass
class Pairing:
    a: WeightsSide
    b: WeightsSide
    selection: re.Pattern[str] | None  # `--only`
    pairs: list[Pair] = field(default_factory=list)
    quantized: list[QuantizedPair] = field(default_factory=list)
    left_out: int = 0  # by the selection
    only: dict[str, list[str]] = field(default_factory=lambda: {"A": [], "B": []})
    not_compared: list[NotCompared] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)
    # Tied on a guess, with the side that has each. If one differs from its stand-in, the guess was wrong.
    perhaps_tied: dict[str, tuple[WeightsSide, WeightsSide]] = field(default_factory=dict)
    padded: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @cached_property
    def _schemes(self) -> dict[str, Scheme | None]:
        return {side.label: read_scheme(side.weights) for side in (self.a, self.b)}

    def selects(self, *names: str) -> bool:
        chosen = self.selection is None or any(map(self.selection.search, names))
        self.left_out += not chosen
        return chosen

    def add(self, name_a: str, name_b: str, name: str | None = None, remark: str = "") -> None:
        a, b = self.a.tensors[name_a], self.b.tensors[name_b]
        name = name or (name_a if self.b.layout and not self.a.layout else name_b)
        for side, tensor in ((self.a, a), (self.b, b)):
            if tensor.unreadable:
                return self.skip(name, side, tensor.unreadable, tensor)
        for side, own, source in ((self.a, name_a, b), (self.b, name_b, a)):
            if own in side.quantized:
                scheme = self._schemes[side.label]
                return self.quantized.append(QuantizedPair(name, source, side.quantized[own], side.label, scheme))
        if rows := real_rows(name, a, b, (self.a, self.b)):
            self.padded.append(f"{name} ({rows:,} rows of {a.words[0]:,} and {b.words[0]:,})")
            a, b = narrowed(a, 0, rows), narrowed(b, 0, rows)
        naive = self.a.naive.get(name_a, a), self.b.naive.get(name_b, b)
        centered = next((s.label for s, own in ((self.a, name_a), (self.b, name_b)) if own in s.zero_centered), None)
        layout = self.a.layout or self.b.layout
        return self.pairs.append(Pair(name, a, b, remark, None if naive == (a, b) else naive, layout, centered))

    def skip(self, name: str, side: WeightsSide, reason: str, tensor: Tensor | None = None) -> None:
        self.not_compared.append(NotCompared(name, side.label, reason))
        if reason != LOST:
            message = f"{name} in {side.label} was not compared: {reason}."
            details = {"tensor": name, "file": tensor and tensor.file_at(), "missing_evidence": True}
            self.findings.append(note("not_compared", f"{name} was not compared", message, **details))

    def one_sided(self, name: str, side: WeightsSide, other: WeightsSide) -> None:
        self.only[side.label].append(name)
        message = f"{name} is in {side.label} ({side.weights.shown}) and not in {other.label} ({other.weights.shown})."
        details = {"tensor": name, "file": side.tensors[name].file_at(), "evidence": {"side": side.label}}
        self.findings.append(fault("one_sided_tensor", f"{name} is only in {side.label}", message, **details))


def pair_up(weights_a: Weights, weights_b: Weights, renames: Renames, selection: re.Pattern[str] | None) -> Pairing:
    a, b = WeightsSide.of("A", weights_a), WeightsSide.of("B", weights_b)
    converted = _align(a, b, renames)
    pairing = Pairing(a, b, selection)
    matches = _match(list(a.tensors), list(b.tensors), renames)
    for name_a, name_b in matches.items():
        if pairing.selects(name_a, name_b, a.tensors[name_a].name, b.tensors[name_b].name):
            pairing.add(name_a, name_b)
    left_a = _settle(pairing, a, b, set(matches))
    left_b = _settle(pairing, b, a, set(matches.values()))
    for side, left, other, others_left in ((a, left_a, b, left_b), (b, left_b, a, left_a)):
        for name in filter(pairing.selects, side.unmapped):
            pairing.skip(name, side, f"{side.unmapped[name]}; --map can name its counterpart")
        unknown = set(map(_region, [*others_left, *other.unmapped])) if converted else set()
        for name in left:
            if not pairing.selects(name, side.tensors[name].name):
                continue
            if other.weights.damaged:
                pairing.skip(name, side, LOST)
            elif _region(name) in unknown:  # these may be each other's counterparts
                pairing.skip(
                    name, side, f"no counterpart is known in {other.label}; --map can name one", side.tensors[name]
                )
            else:
                pairing.one_sided(name, side, other)
    return pairing


def _align(a: WeightsSide, b: WeightsSide, renames: Renames) -> bool:
    """Brings both to one layout. Returns whether one had to be translated."""
    if a.weights.is_sliced != b.weights.is_sliced:
        sliced = a.weights if a.weights.is_sliced else b.weights
        raise InputError(f"{sliced.shown} holds each rank's own slices, and can be compared only with its like")
    recognize(a)
    recognize(b)
    if a.is_megatron != b.is_megatron:
        megatron, other = (a, b) if a.is_megatron else (b, a)
        unwrap_hugging_face(other)
        Translation(megatron, other, renames).apply()
    elif (llama_prefix(a) is None) != (llama_prefix(b) is None):
        llama, other = (b, a) if llama_prefix(a) is None else (a, b)
        unwrap_hugging_face(other)
        translate_llama(llama, other, renames)
    elif not a.is_megatron:
        unwrap(a, b, renames)
    for step in (unfuse_experts, merge_quantized):
        step(a, b)
        step(b, a)
    return a.layout != b.layout


def _region(name: str) -> str:
    """A tensor's counterpart is in the same tower, and in a layer of the same number."""
    if is_other_modality(name):
        return "tower"
    if "mtp" in name:
        return "mtp"
    return next((part for part in name.split(".") if part.isdecimal()), "")


def _match(names_a: list[str], names_b: list[str], renames: Renames) -> dict[str, str]:
    """Each way of spelling gets the names that the ways before it left over."""
    matches: dict[str, str] = {}
    for spell_a, spell_b in (
        (lambda name: renames(name) if renames(name) != name else None, str),
        (str, str),
        (str, renames),
        (text_model_name, text_model_name),
        (common_name, common_name),
    ):
        taken = set(matches.values())
        free = {spell_b(name): name for name in names_b if name not in taken}
        for name in names_a:
            if name not in matches and (spelling := spell_a(name)) in free:
                matches[name] = free.pop(spelling)
    return {name: matches[name] for name in names_a if name in matches}


def _settle(pairing: Pairing, side: WeightsSide, other: WeightsSide, matched: set[str]) -> list[str]:
    """Accounts for the tensors that need no namesake, and returns the rest."""
    compared = {side.tensors[name].storage for name in matched} - {None}
    left = []
    for name, tensor in side.tensors.items():
        if name in matched:
            continue
        if pairing.selection and not any(map(pairing.selection.search, (name, tensor.name))):
            left.append(name)
        elif name in side.outside:
            pairing.ignored.append(name)
        elif is_discarded(name, tensor):
            pairing.buffers.append(name)
        elif tensor.storage in compared and not is_untied(name, other):
            pairing.tied.append(name)
        elif not other.weights.damaged and (stand_in := tied_stand_in(name, tensor, other)):
            pairing.tied.append(name)
            if ties_head(other) is None:
                pairing.perhaps_tied[name] = side, other
            remark = f" {other.label} has no {name}, so its {stand_in} stands in, as in a tied model."
            pairing.add(*((name, stand_in) if side is pairing.a else (stand_in, name)), name, remark)
        else:
            left.append(name)
    return left


def allowances(pairing: Pairing) -> list[Finding]:
    """Notes on what was taken as equal without being the same in both files."""
    leftovers = [
        note(
            "leftover_prefix",
            f"{part} was taken off {side.label}'s names",
            f"{side.weights.shown} has {part} in its names, so a loader does not find its weights.",
        )
        for side in (pairing.a, pairing.b)
        for part in sorted(side.leftovers)
        if side.weights.needs_config and (part != "base_model.model." or side.weights.config.values)
    ]
    return leftovers + [
        note(kind, f"{count(len(names), 'tensor')} {title}", f"{what}: {listed(names)}.")
        for kind, names, title, what in (
            ("tied", pairing.tied, "tied", "On one side only, and taken as tied to another tensor"),
            ("padding", pairing.padded, "padded", "Vocabulary padding is left out"),
            ("buffers", pairing.buffers, "that loaders discard", "Buffers on one side only, which loaders compute"),
            ("beside_model", pairing.ignored, "beside the model", "Outside the model, on one side only, and ignored"),
        )
        if names
    ]
