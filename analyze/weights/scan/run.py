"""Scans every tensor that an earlier run has not."""

import operator
from functools import partial
from pathlib import Path

from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.result import Result, Table
from tapreport.analyze.weights.findings import DamageError
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.result import figure, skipped_entries, source_fields, weights_result
from tapreport.analyze.weights.roles import parameter_total, training_state
from tapreport.analyze.weights.work import Workers

from .journal import Journal
from .row import Row
from .summary import Summary, summary_jobs


def scan(workers: Workers, weights: Weights, large: float, csv: Path | None) -> Result:
    tensors, unread = weights.with_values()
    journal = Journal(csv, weights, large) if csv and workers.ranks.rank == 0 else None
    rows, notes = workers.ranks.gather(lambda: journal.resume() if journal else ({}, []))[0]
    findings = [*weights.findings, *weights.unread_files(), *weights.emptiness(), *unread, *notes]
    left = [tensor for tensor in tensors if tensor.name not in rows]
    total = sum(tensor.nbytes for tensor in left)
    for tensor, summary in workers.fold("scan", total, left, partial(summary_jobs, large=large), operator.add):
        if isinstance(summary, DamageError):
            findings.append(summary.finding(tensor.name))
            continue
        rows[tensor.name] = Row.of(tensor, summary or Summary())
        if journal:
            journal.append(rows[tensor.name])
    stored = weights.stored
    state = training_state(stored)
    ordered = [rows[tensor.name] for tensor in tensors if tensor.name in rows]
    for row in ordered:
        findings += row.findings(stored[row.tensor], large, row.tensor in state)
    values = sum(row.elements for row in ordered)
    check = Coverage.of(
        "values", len(ordered), f"{count(values, 'value')} in {count(len(ordered), 'tensor')}", "no tensor"
    )
    parameters = parameter_total(weights.tensors)
    return weights_result(
        findings,
        [check],
        if_clean=f"no fault in {count(len(ordered), 'tensor')}",
        clean_place=weights.shown,
        facts={"model": count(parameters, "parameter") + skipped_entries(weights)},
        tables=[_table(ordered)] if ordered else [],
        fields={"parameters": parameters, "tensor_elements": values, **source_fields(weights), "tensors": ordered},
    )


def _table(rows: list[Row]) -> Table:
    cells = []
    for row in rows:
        figures = [figure(value, 4) for value in (row.min, row.max, row.mean, row.std)]
        counts = [f"{number:,}" for number in (row.nan, row.inf, row.zeros, row.large)]
        first = "-" if row.first_bad is None else str(list(row.first_bad))
        cells.append([row.tensor, str(list(row.shape)), row.dtype, *figures, *counts, first, row.histogram])
    header = ["tensor", "shape", "dtype", "min", "max", "mean", "std"]
    header += ["NaN", "Inf", "zero", "large", "first bad", "histogram"]
    marked = frozenset(number for number, row in enumerate(rows) if row.first_bad is not None)
    return Table("", cells, header, text_columns=3, marked=marked, above_verdict=True)
