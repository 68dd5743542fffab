"""Decides which tensor of A is compared with which of B, and what to say of the rest."""

from dataclasses import dataclass, field

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.weights.findings import fault, note
from tapreport.analyze.weights.inventory import LOST, Weights
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.views import narrowed

from .megatron import Translation, recognize
from .renames import Renames
from .sides import WeightsSide, text_model_name, unwrap, unwrap_hugging_face
from .vocabulary import is_untied, real_rows, tied_stand_in, ties_head


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    a: Tensor
    b: Tensor
    remark: str = ""
    naive: tuple[Tensor, Tensor] | None = None  # a and b, had QKV been cut without regard to its groups


@dataclass(frozen=True)
class NotCompared:
    tensor: str
    side: str
    reason: str


@dataclass
class Pairing:
    a: WeightsSide
    b: WeightsSide
    pairs: list[Pair] = field(default_factory=list)
    only: dict[str, list[str]] = field(default_factory=lambda: {"A": [], "B": []})
    not_compared: list[NotCompared] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)
    # Tied on a guess, with the side that has each. If one differs from its stand-in, the guess was wrong.
    perhaps_tied: dict[str, tuple[WeightsSide, WeightsSide]] = field(default_factory=dict)
    padded: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def add(self, name_a: str, name_b: str, name: str | None = None, remark: str = "") -> None:
        a, b = self.a.tensors[name_a], self.b.tensors[name_b]
        name = name or (name_a if self.b.is_megatron and not self.a.is_megatron else name_b)
        for side, tensor in ((self.a, a), (self.b, b)):
            if tensor.unreadable:
                return self.skip(name, side, tensor.unreadable, tensor)
        if rows := real_rows(name, a, b, (self.a, self.b)):
            self.padded.append(f"{name} ({rows:,} rows of {a.words[0]:,} and {b.words[0]:,})")
            a, b = narrowed(a, 0, rows), narrowed(b, 0, rows)
        naive = self.a.naive.get(name_a, a), self.b.naive.get(name_b, b)
        return self.pairs.append(Pair(name, a, b, remark, None if naive == (a, b) else naive))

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


def pair_up(weights_a: Weights, weights_b: Weights, renames: Renames) -> Pairing:
    a, b = WeightsSide.of("A", weights_a), WeightsSide.of("B", weights_b)
    recognize(a)
    recognize(b)
    if converted := a.is_megatron != b.is_megatron:
        megatron, other = (a, b) if a.is_megatron else (b, a)
        unwrap_hugging_face(other)
        Translation(megatron, other, renames).apply()
    elif not a.is_megatron:
        unwrap(a, b, renames)
    pairing = Pairing(a, b)
    matches = _match(list(a.tensors), list(b.tensors), renames)
    for name_a, name_b in matches.items():
        pairing.add(name_a, name_b)
    left_a = _settle(pairing, a, b, set(matches))
    left_b = _settle(pairing, b, a, set(matches.values()))
    for side, left, other, others_left in ((a, left_a, b, left_b), (b, left_b, a, left_a)):
        for name, why in side.unmapped.items():
            pairing.skip(name, side, f"{why}; --map can name its counterpart")
        for name in left:
            if other.weights.damaged:
                pairing.skip(name, side, LOST)
            elif converted and (others_left or other.unmapped):  # these may be each other's counterparts
                pairing.skip(
                    name, side, f"no counterpart is known in {other.label}; --map can name one", side.tensors[name]
                )
            else:
                pairing.one_sided(name, side, other)
    return pairing


def _match(names_a: list[str], names_b: list[str], renames: Renames) -> dict[str, str]:
    """Each way of spelling gets the names that the ways before it left over."""
    matches: dict[str, str] = {}
    for spell_a, spell_b in (
        (lambda name: renames(name) if renames(name) != name else None, str),
        (str, str),
        (str, renames),
        (text_model_name, text_model_name),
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
        if name in side.outside:
            pairing.ignored.append(name)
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
    return [
        note(kind, f"{count(len(names), 'tensor')} {title}", f"{what}: {listed(names)}.")
        for kind, names, title, what in (
            ("tied", pairing.tied, "tied", "On one side only, and taken as tied to another tensor"),
            ("padding", pairing.padded, "padded", "Vocabulary padding is left out"),
            ("beside_model", pairing.ignored, "beside the model", "Outside the model, on one side only, and ignored"),
        )
        if names
    ]
