"""Compares every pair, then looks for a pattern in those that differ."""

import operator
import re
from dataclasses import replace
from typing import Any

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.result.result import Result
from tapreport.analyze.weights.findings import DamageError, fault, note
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.work import Workers

from .difference import Difference, comparable, difference_jobs
from .pairing import Pair, Pairing, allowances, pair_up
from .patterns import WeightPattern, find_pattern, glance, is_one_more
from .quantization import compare_quantized
from .renames import Renames
from .settings import differing_settings
from .summary import pairing_result

MOST_SUSPECTS = 8


def diff(workers: Workers, a: Weights, b: Weights, renames: Renames, only: re.Pattern[str] | None = None) -> Result:
    pairing = pair_up(a, b, renames, only)
    findings = [_on_side(label, finding) for label, side in (("A", a), ("B", b)) for finding in _own(side)]
    differences: dict[Pair, Difference] = {}
    compared: list[Pair] = []
    total = sum(pair.a.nbytes for pair in pairing.pairs)
    for pair, result in workers.fold("diff", total, pairing.pairs, lambda p: difference_jobs(p.a, p.b), operator.add):
        if isinstance(result, DamageError):
            findings.append(result.finding(pair.name))
            continue
        unequal = bool(result and result.count) or pair.a.shape != pair.b.shape
        if unequal and pair.name in pairing.perhaps_tied:
            pairing.tied.remove(pair.name)
            pairing.one_sided(pair.name, *pairing.perhaps_tied.pop(pair.name))
            continue
        compared.append(pair)
        if unequal or pair.a.dtype != pair.b.dtype:
            differences[pair] = result or Difference()
    findings += _zero_centered(workers, pairing, compared, differences)
    patterns = _patterns(workers, [pair for pair in differences if pair.a.elements and pair.b.elements])
    findings += [_finding(pair, difference, patterns.get(pair)) for pair, difference in differences.items()]
    is_rescaled = any("norm" in pair.name and difference.count for pair, difference in differences.items())
    findings += pairing.findings + compare_quantized(workers, pairing.quantized, is_rescaled)
    findings += allowances(pairing) + differing_settings(a.config, b.config)
    tensors = len(compared) + len(pairing.quantized)
    if not tensors and not any(finding.decides for finding in findings):
        if only and pairing.left_out:
            raise InputError(f"--only {only.pattern} matches no tensor that can be compared")
        findings.append(note("no_tensors", "nothing to compare", "Neither side has weights.", missing_evidence=True))
    elements = sum(pair.a.elements for pair in compared if comparable(pair.a, pair.b))
    elements += sum(pair.source.elements for pair in pairing.quantized)
    detail = f"{count(elements, 'value')} in {count(tensors, 'tensor')}"
    checks = [Coverage.of("bits", tensors, detail, "no tensor is on both sides")]
    if pairing.left_out:
        checks.append(Coverage("other tensors", False, reason=f"--only leaves out {pairing.left_out:,}"))
    if state := len(pairing.a.state) + len(pairing.b.state):
        checks.append(
            Coverage("training state", False, reason=f"{count(state, 'tensor')} of optimizer and progress state")
        )
    return pairing_result(findings, checks, pairing, tensors, elements, len(differences) + len(pairing.quantized))


def _zero_centered(
    workers: Workers, pairing: Pairing, compared: list[Pair], differences: dict[Pair, Difference]
) -> list[Finding]:
    """Megatron may store Gated DeltaNet's output norm less 1. Without args that say, both forms are taken as right."""
    args = pairing.a.weights.megatron_args | pairing.b.weights.megatron_args
    stated = args.get("layernorm_zero_centered_gamma", args.get("apply_layernorm_1p"))
    norms = [pair for pair in compared if pair.zero_centered and comparable(pair.a, pair.b) and stated is not False]

    def is_converted(pair: Pair) -> bool:
        return is_one_more(pair.a, pair.b) if pair.zero_centered == "A" else is_one_more(pair.b, pair.a)

    findings, converted = [], []
    for pair, fits in workers.each("diff", norms, lambda pair: pair.a.nbytes, is_converted):
        if fits is True and pair in differences:
            del differences[pair]
            converted.append(pair.name)
        elif stated is True and pair not in differences:
            message = f"{pair.name} has the same bits, but Megatron's is zero-centered, so the export needs 1 + w."
            details: dict[str, Any] = {"tensor": pair.name, "evidence": {"pattern": "one_plus_w"}}
            findings.append(fault("values_differ", f"{pair.name} is off by one: a 1+w norm", message, **details))
    if converted:
        message = (
            f"Stored as w by Megatron and as 1 + w by Hugging Face, and equal to within rounding: {listed(converted)}."
        )
        findings.append(note("zero_centered", f"{count(len(converted), 'norm')} zero-centered", message))
    return findings


def _own(side: Weights) -> list[Finding]:
    return side.findings + side.unread_files()


def _on_side(label: str, finding: Finding) -> Finding:
    return replace(finding, message=f"In {label}: {finding.message}", evidence=finding.evidence | {"side": label})


def _patterns(workers: Workers, pairs: list[Pair]) -> dict[Pair, WeightPattern]:
    starts = dict(workers.each("explain", pairs, lambda pair: pair.a.nbytes, lambda p: (glance(p.a), glance(p.b))))
    glances = {pair: start for pair, start in starts.items() if isinstance(start, tuple)}
    by_start: dict[bytes, list[Pair]] = {}
    by_both: dict[tuple[bytes, bytes], list[Pair]] = {}
    for pair, (start_a, start_b) in glances.items():
        by_start.setdefault(start_a, []).append(pair)
        by_both.setdefault((start_a, start_b), []).append(pair)

    def explain(pair: Pair) -> WeightPattern | None:
        start_a, start_b = glances[pair]
        alike = by_both.get((start_b, start_a), [])[:MOST_SUSPECTS] + by_start.get(start_b, [])[:MOST_SUSPECTS]
        return find_pattern(pair, [other for other in dict.fromkeys(alike) if other is not pair])

    found = workers.each("explain", list(glances), lambda pair: pair.a.nbytes, explain)
    return {pair: pattern for pair, pattern in found if isinstance(pattern, WeightPattern)}


def _finding(pair: Pair, difference: Difference, pattern: WeightPattern | None) -> Finding:
    a, b, counted = pair.a, pair.b, comparable(pair.a, pair.b)
    sentences = []
    if a.shape != b.shape:
        sentences.append(f"{pair.name} has shape {list(a.shape)} in A and {list(b.shape)} in B.")
    if a.dtype != b.dtype:
        equal = ", with equal values" if counted and not difference.count else ""
        sentences.append(f"{pair.name} is {a.dtype.name} in A and {b.dtype.name} in B{equal}.")
    if difference.count:
        where = f"{difference.count:,} of {a.elements:,} elements, the first at {list(difference.first or ())}"
        sentences.append(f"{'It' if sentences else pair.name} differs in {where}.")
    if difference.largest is not None:
        sentences.append(f"The largest difference is {difference.largest:.4g}, at {list(difference.largest_at or ())}.")
    if difference.nonfinite:
        sentences.append(f"At {difference.nonfinite:,} of them, a side is not finite.")
    evidence = {
        "differing": difference.count if counted else None,
        "elements": a.elements,
        "index": difference.first,
        "largest_difference": difference.largest,
        "largest_at": difference.largest_at,
        "nonfinite": difference.nonfinite,
        "pattern": pattern and pattern.name,
        "other_tensor": pattern and pattern.other,
        "factor": pattern and pattern.factor,
        **{
            label: {
                "name": its.name,
                "file": its.file_at(difference.first),
                "dtype": its.dtype.name,
                "shape": its.shape,
            }
            for label, its in (("a", a), ("b", b))
        },
    }
    return fault(
        "shape_differs" if a.shape != b.shape else "dtype_differs" if a.dtype != b.dtype else "values_differ",
        f"{pair.name} {pattern.title if pattern else 'differs'}",
        " ".join(sentences + ([pattern.sentence] if pattern else [])) + pair.remark,
        tensor=pair.name,
        file=b.file_at(difference.first),
        evidence=evidence,
    )
