"""`tapreport weights verify`: is the save whole?"""

import operator
import re
from collections import Counter
from dataclasses import replace

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage, Finding, Verdict
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.result.result import Result, Table

from .files import Location, as_text
from .findings import DamageError, fault
from .finite import finite_jobs
from .inventory import Weights
from .metrics import StepMetrics, read_metrics
from .result import figure, skipped_entries, source_fields, weights_result
from .roles import training_state
from .tensor import Tensor
from .text import read_object
from .work import Workers

# Adapters and Mistral's own format have their own.
CONFIGS = ("config.json", "adapter_config.json", "params.json")


def verify(
    workers: Workers, weights: Weights, scan_finite: bool, required: list[str], metrics_at: tuple[str, int] | None
) -> Result:
    findings = [*weights.findings, *weights.unread_files(), *weights.emptiness(), *_missing_head(weights)]
    # Only rank 0 prints, but an error in these must stop all the ranks.
    metrics, beside, checks = workers.ranks.agree(lambda: _beside(weights, required, metrics_at), lambda _: None)
    if scan_finite:
        scanned, found = _scan_finite(workers, weights)
    else:
        scanned, found = 0, _locate_chunks(workers, weights)
    tensors = len(weights.tensors)
    indexed = tensors if weights.index else 0
    checks += [
        Coverage.of("shards", tensors, f"{count(tensors, 'tensor')} against the files' sizes", "no tensor"),
        Coverage.of("index", indexed, f"{weights.index} against the shards", "there is no index"),
        Coverage.of("finite", scanned, count(scanned, "value"), "no values" if scan_finite else "needs --scan-finite"),
        metrics.coverage if metrics else Coverage("metrics", False, reason="needs --metrics and --expected-step"),
    ]
    findings += found + beside + (metrics.findings() if metrics else [])
    return _result(findings, checks, weights, scanned, metrics)


def _result(
    findings: list[Finding], checks: list[Coverage], weights: Weights, scanned: int, metrics: StepMetrics | None
) -> Result:
    tensors = weights.tensors.values()
    elements = sum(tensor.elements for tensor in tensors)
    shards = sum(not file.name.endswith(".metadata") and file.name != "common.pt" for file in weights.files)
    dtypes = dict(Counter(tensor.dtype.name for tensor in tensors).most_common())
    by_dtype = ", ".join(f"{number:,} {name}" for name, number in dtypes.items())
    contents = f"{count(elements, 'element')} · tensors: {by_dtype}{skipped_entries(weights)}"
    tables = []
    if metrics and metrics.rows:
        tables.append(Table(f"step {metrics.step}", [[key, figure(value, 6)] for key, value in metrics.values.items()]))
    result = weights_result(
        findings,
        checks,
        if_clean=f"{count(len(tensors), 'tensor')} in {count(shards, 'shard')}",
        clean_place=weights.shown,
        facts={weights.format: contents} if tensors else {},
        tables=tables,
    )
    fields = {
        "healthy": result.verdict is Verdict.CLEAN,
        "problems": [finding.message for finding in result.findings if finding.decides],
        "shards": shards,
        "tensors": len(tensors),
        "tensor_elements": elements,
        "dtype_tensor_counts": dtypes,
        "finite_scanned_elements": scanned,
        "terminal_metrics": metrics.values if metrics else None,
    }
    return replace(result, fields=fields | source_fields(weights))


def _beside(
    weights: Weights, required: list[str], metrics_at: tuple[str, int] | None
) -> tuple[StepMetrics | None, list[Finding], list[Coverage]]:
    """Everything but the weights themselves."""
    metrics = None
    if metrics_at:
        if (file := Location.of(metrics_at[0]).file()) is None:
            raise InputError(f"the metrics file {metrics_at[0]} does not exist")
        metrics = read_metrics(file, metrics_at[1])
    findings, config = _check_config(weights)
    for name in required:
        if (weights.folder / name).file() is None and (weights.folder / name).names() is None:
            findings.append(_missing_file(weights, as_text(name)))
    wanted = Coverage.of("required files", len(required), listed(map(as_text, required)), "needs --require-file")
    return metrics, findings, [config, wanted]


def _missing_file(weights: Weights, name: str) -> Finding:
    return fault("missing_file", f"{name} is missing", f"{weights.folder.shown} has no {name}.", file=name)


def _check_config(weights: Weights) -> tuple[list[Finding], Coverage]:
    file = next(filter(None, ((weights.folder / name).file() for name in CONFIGS)), None)
    if file is None and not weights.needs_config:
        return [], Coverage("config", False, reason="only a Hugging Face folder must have one")
    if file is None:
        return [_missing_file(weights, CONFIGS[0])], Coverage("config", True, 1, detail=CONFIGS[0])
    findings = []
    try:
        read_object(file)
    except InputError as error:
        findings.append(fault("bad_config", f"{file.name} is unusable", f"{error}.", file=file.name))
    return findings, Coverage("config", True, 1, detail=file.name)


def _missing_head(weights: Weights) -> list[Finding]:
    """A loader fills it with random numbers. Without an index to say so, nothing else would notice."""
    untied = weights.config.ties_head is False and "ForCausalLM" in str(weights.config.architecture)
    headless = "model.norm.weight" in weights.tensors and not any(
        map(re.compile("head|^output").search, weights.tensors)
    )
    if not (weights.needs_config and untied and headless) or weights.damaged:
        return []
    message = "There is no lm_head.weight, and config.json does not tie it to the embedding."
    return [fault("missing_tensor", "lm_head.weight is missing", message, tensor="lm_head.weight", file="config.json")]


def _scan_finite(workers: Workers, weights: Weights) -> tuple[int, list[Finding]]:
    tensors, findings = weights.with_values()
    state, scanned = training_state(weights.stored), 0
    total = sum(tensor.nbytes for tensor in tensors)
    for tensor, result in workers.fold("verify", total, tensors, finite_jobs, operator.add):
        if isinstance(result, DamageError):
            findings.append(result.finding(tensor.name))
            continue
        scanned += tensor.elements
        if result and result.first is not None:
            findings.append(result.finding(tensor, tensor.name in state))
    return scanned, findings


def _locate_chunks(workers: Workers, weights: Weights) -> list[Finding]:
    """torch puts a header before each chunk's data."""

    def locate(tensor: Tensor) -> bool:
        return all(chunk.locate() for chunk in tensor.chunks)

    tensors = [] if weights.format == "safetensors" else [t for t in weights.tensors.values() if not t.unreadable]
    results = workers.each("verify", tensors, lambda tensor: tensor.nbytes, locate)
    return [result.finding(tensor.name) for tensor, result in results if isinstance(result, DamageError)]
