"""Scans every tensor that an earlier run has not."""

import operator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...findings import Coverage
from ...phrases import count
from ..findings import DamageError, Outcome
from ..inventory import Weights
from ..roles import parameter_total, training_state
from ..work import Workers
from .journal import Journal
from .row import Row
from .summary import Summary, summary_jobs


@dataclass(frozen=True)
class Scan(Outcome):
    weights: Weights
    rows: list[Row]
    parameters: int

    @property
    def elements(self) -> int:
        return sum(row.elements for row in self.rows)


def scan(workers: Workers, weights: Weights, large: float, csv: Path | None) -> Scan:
    tensors, unread = weights.with_values()
    journal = Journal(csv, weights, large) if csv and workers.ranks.rank == 0 else None
    rows, notes = workers.ranks.gather(lambda: journal.resume() if journal else ({}, []))[0]
    findings = [*weights.findings, *weights.emptiness(), *unread, *notes]
    left = [tensor for tensor in tensors if tensor.name not in rows]
    total = sum(tensor.nbytes for tensor in left)
    for tensor, summary in workers.fold("scan", total, left, partial(summary_jobs, large=large), operator.add):
        if isinstance(summary, DamageError):
            findings.append(summary.finding(tensor.name))
            continue
        rows[tensor.name] = Row.of(tensor, summary or Summary())
        if journal:
            journal.append(rows[tensor.name])
    state = training_state(weights.tensors)
    ordered = [rows[tensor.name] for tensor in tensors if tensor.name in rows]
    for row in ordered:
        findings += row.findings(weights.tensors[row.tensor], large, row.tensor in state)
    values = sum(row.elements for row in ordered)
    check = Coverage.of(
        "values", len(ordered), f"{count(values, 'value')} in {count(len(ordered), 'tensor')}", "no tensor"
    )
    return Scan(findings, [check], weights, ordered, parameter_total(weights.tensors))
