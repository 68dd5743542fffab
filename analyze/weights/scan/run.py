"""Scans every tensor that an earlier run has not."""

import operator
from functools import partial
from pathlib import Path

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.result import Result, Table
from tapreport.analyze.weights.findings import DamageError
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.names import is_discarded
from tapreport.analyze.weights.quantized.parts import scales_of
from tapreport.analyze.weights.result import figure, skipped_entries, source_fields, weights_result
from tapreport.analyze.weights.roles import parameter_total, training_state
from tapreport.analyze.weights.values.checksums import check_checksums
from tapreport.analyze.weights.values.dead import dead_weights, empty_weights
from tapreport.analyze.weights.values.scales import bad_scales
from tapreport.analyze.weights.work import Workers

from .journal import Journal
from .row import Row
from .summary import Summary, summary_jobs


def scan(workers: Workers, weights: Weights, large: float, csv: Path | None) -> Result:
    tensors, unread = weights.with_values()
    journal = Journal(csv, weights, large) if csv and workers.ranks.rank == 0 else None
    rows, notes = workers.ranks.gather(lambda: journal.resume() if journal else ({}, []))[0]
    findings = [*weights.findings, *weights.unread_files(), *weights.emptiness(), *unread, *notes]
    mismatches, checksums = _checksums(workers, weights, journal, is_resumed=bool(rows))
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
    scales = scales_of(weights.tensors)
    for row in ordered:
        tensor = stored[row.tensor]
        is_weight = row.tensor not in scales and not is_discarded(row.tensor, tensor)
        findings += row.findings(tensor, large, row.tensor in state, may_be_large=not is_weight)
    findings += empty_weights(weights) + dead_weights(workers, weights) + bad_scales(workers, weights) + mismatches
    values = sum(row.elements for row in ordered)
    check = Coverage.of(
        "values", len(ordered), f"{count(values, 'value')} in {count(len(ordered), 'tensor')}", "no tensor"
    )
    parameters = parameter_total(weights.tensors)
    return weights_result(
        findings,
        [check, checksums],
        required=("values",),
        if_clean=f"no fault in {count(len(ordered), 'tensor')}",
        clean_place=weights.shown,
        facts={"model": count(parameters, "parameter") + skipped_entries(weights)},
        tables=[_table(ordered)] if ordered else [],
        fields={"parameters": parameters, "tensor_elements": values, **source_fields(weights), "tensors": ordered},
    )


def _checksums(
    workers: Workers, weights: Weights, journal: Journal | None, is_resumed: bool
) -> tuple[list[Finding], Coverage]:
    """They come before the first row, and a scan that fails one cannot be resumed."""
    if is_resumed and weights.checksums:
        return [], Coverage("checksums", False, reason="a resumed scan does not read them again")
    findings, coverage = check_checksums(workers, weights)
    if findings and journal:
        journal.forbid_resuming()
    return findings, coverage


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
