"""Runs every check of `verify`, and gathers their findings."""

from collections import Counter
from dataclasses import replace

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage, Finding, Verdict
from tapreport.analyze.result.phrases import count, listed
from tapreport.analyze.result.result import Result, Table
from tapreport.analyze.weights.files import Location, as_text
from tapreport.analyze.weights.findings import fault
from tapreport.analyze.weights.inventory import Weights
from tapreport.analyze.weights.model.head import stored_head_differs
from tapreport.analyze.weights.model.run import check_model
from tapreport.analyze.weights.result import figure, skipped_entries, source_fields, weights_result
from tapreport.analyze.weights.text import read_object
from tapreport.analyze.weights.work import Workers

from .companions import check_companions
from .contents import NEEDS_FLAG, check_contents
from .metrics import StepMetrics, read_metrics

# Adapters and Mistral's own format have their own.
CONFIGS = ("config.json", "adapter_config.json", "params.json")


def verify(
    workers: Workers, weights: Weights, scan_finite: bool, required: list[str], metrics_at: tuple[str, int] | None
) -> Result:
    # Only rank 0 prints, but an error in these must stop all the ranks.
    metrics, beside, checks = workers.ranks.agree(lambda: _beside(weights, required, metrics_at), lambda _: None)
    misfits, model_checks = workers.ranks.agree(lambda: check_model(weights), lambda _: None)
    contents = check_contents(workers, weights, scan_finite)
    companions = check_companions(workers, weights, scan_finite)
    tensors, scanned = len(weights.tensors), contents.scanned
    indexed = tensors if weights.index else 0
    values = f"{count(scanned, 'value')}, for NaN, Inf, dead weights and dead scales"
    checks += [
        Coverage.of("shards", tensors, f"{count(tensors, 'tensor')} against the files' sizes", "no tensor"),
        Coverage.of("index", indexed, f"{weights.index} against the shards", "there is no index"),
        *model_checks,
        *[Coverage("other files", True, len(companions.read), detail=listed(companions.read, 4))]
        * bool(companions.read),
        Coverage.of("finite", scanned, values, "no values" if scan_finite else NEEDS_FLAG),
        contents.checksums,
        metrics.coverage if metrics else Coverage("metrics", False, reason="needs --metrics and --expected-step"),
    ]
    findings = [*weights.findings, *misfits, *contents.findings, *companions.findings, *beside]
    findings += stored_head_differs(workers, weights) if scan_finite else []
    findings += (metrics.findings() if metrics else []) + weights.unread_files(companions.read)
    return _result(findings + ([] if misfits else weights.emptiness()), checks, weights, scanned, metrics)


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
    if not (files := list(filter(None, map(weights.beside, CONFIGS)))):
        if weights.needs_config:
            return [_missing_file(weights, CONFIGS[0])], Coverage("config", True, 1, detail=CONFIGS[0])
        return [], Coverage("config", False, reason="only a Hugging Face folder must have one")
    files += filter(None, [weights.beside("generation_config.json")])
    findings = []
    for file in files if weights.is_whole else files[:1]:
        try:
            read_object(file)
        except InputError as error:
            findings.append(fault("bad_config", f"{file.name} is unusable", f"{error}.", file=file.name))
    return findings, Coverage("config", True, 1, detail=files[0].name)
