"""Compares every pair, then looks for a pattern in those that differ."""

import operator
from dataclasses import replace

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.result import Result
from tapreport.analyze.weights.findings import DamageError, fault, note
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.work import Workers

from .difference import Difference, comparable, difference_jobs
from .pairing import Pair, allowances, pair_up
from .patterns import WeightPattern, find_pattern, glance
from .renames import Renames
from .summary import pairing_result

MOST_SUSPECTS = 8


def diff(workers: Workers, a: Weights, b: Weights, renames: Renames) -> Result:
    pairing = pair_up(a, b, renames)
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
    patterns = _patterns(workers, [pair for pair in differences if pair.a.elements and pair.b.elements])
    findings += [_finding(pair, difference, patterns.get(pair)) for pair, difference in differences.items()]
    findings += pairing.findings + allowances(pairing)
    if not compared and not any(finding.decides for finding in findings):
        findings.append(note("no_tensors", "nothing to compare", "Neither side has weights.", missing_evidence=True))
    elements = sum(pair.a.elements for pair in compared if comparable(pair.a, pair.b))
    detail = f"{count(elements, 'value')} in {count(len(compared), 'tensor')}"
    checks = [Coverage.of("bits", len(compared), detail, "no tensor is on both sides")]
    if state := len(pairing.a.state) + len(pairing.b.state):
        checks.append(
            Coverage("training state", False, reason=f"{count(state, 'tensor')} of optimizer and progress state")
        )
    return pairing_result(findings, checks, pairing, len(compared), elements, len(differences))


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
