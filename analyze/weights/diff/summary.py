"""A comparison of two sets of weight files as a `Result`."""

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.result import Result
from tapreport.analyze.weights.result import skipped_entries, source_fields, weights_result

from .pairing import Pairing


def pairing_result(
    findings: list[Finding], checks: list[Coverage], pairing: Pairing, compared: int, elements: int, differing: int
) -> Result:
    """`compared` and `differing` count tensors."""
    facts = {}
    for side in (pairing.a, pairing.b):
        layout = f", {side.layout}" if side.layout else ""
        kind = side.weights.format or "unreadable"
        facts[side.label] = f"{side.weights.shown} ({kind}{layout}){skipped_entries(side.weights)}"
    counts = {
        "equal": compared - differing,
        "different": differing,
        "only in A": len(pairing.only["A"]),
        "only in B": len(pairing.only["B"]),
        "not compared": len(pairing.not_compared),
    }
    facts["tensors"] = " · ".join(f"{number:,} {what}" for what, number in counts.items() if number) or "none"
    fields = {
        "tensors_compared": compared,
        "tensors_differing": differing,
        "elements_compared": elements,
        "only_in_a": pairing.only["A"],
        "only_in_b": pairing.only["B"],
        "not_compared": pairing.not_compared,
        "tied": pairing.tied,
        "ignored": {
            "a": pairing.a.state,
            "b": pairing.b.state,
            "beside_model": pairing.ignored,
            "buffers": pairing.buffers,
        },
        "a": source_fields(pairing.a.weights),
        "b": source_fields(pairing.b.weights),
    }
    if_clean = f"the same bits in {count(compared, 'tensor')}"
    return weights_result(findings, checks, if_clean=if_clean, facts=facts, fields=fields)
