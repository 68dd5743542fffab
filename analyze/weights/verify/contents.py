"""Checks what the files hold: every value with `--scan-finite`, and otherwise only that the data is there."""

import operator
from dataclasses import dataclass, field

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.weights.findings import DamageError
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.roles import training_state
from tapreport.analyze.weights.tensor import Tensor
from tapreport.analyze.weights.values.checksums import check_checksums
from tapreport.analyze.weights.values.dead import dead_weights, empty_weights
from tapreport.analyze.weights.values.finite import finite_jobs
from tapreport.analyze.weights.values.scales import bad_scales
from tapreport.analyze.weights.work import Workers

NEEDS_FLAG = "needs --scan-finite"


@dataclass
class Contents:
    findings: list[Finding] = field(default_factory=list)
    scanned: int = 0  # of the model's own values
    checksums: Coverage = field(default=Coverage("checksums", False, reason=NEEDS_FLAG))


def check_contents(workers: Workers, weights: Weights, scan_finite: bool) -> Contents:
    contents = Contents(empty_weights(weights))
    if not scan_finite:
        contents.findings += _locate_chunks(workers, weights)
        return contents
    tensors, unread = weights.with_values()
    state, total = training_state(weights.stored), sum(tensor.nbytes for tensor in tensors)
    for tensor, result in workers.fold("verify", total, tensors, finite_jobs, operator.add):
        if isinstance(result, DamageError):
            contents.findings.append(result.finding(tensor.name))
            continue
        contents.scanned += tensor.elements if tensor.name in weights.tensors else 0
        if result and result.first is not None:
            contents.findings.append(result.finding(tensor, tensor.name in state))
    mismatches, contents.checksums = check_checksums(workers, weights)
    contents.findings += unread + dead_weights(workers, weights) + bad_scales(workers, weights) + mismatches
    return contents


def _locate_chunks(workers: Workers, weights: Weights) -> list[Finding]:
    """torch puts a header before each chunk's data."""

    def locate(tensor: Tensor) -> bool:
        return all(chunk.locate() for chunk in tensor.chunks)

    tensors = [] if weights.format == "safetensors" else [t for t in weights.stored.values() if not t.unreadable]
    results = workers.each("verify", tensors, lambda tensor: tensor.nbytes, locate)
    return [result.finding(tensor.name) for tensor, result in results if isinstance(result, DamageError)]
