"""The weights commands' results, as text and as JSON."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from ..findings import Verdict
from ..phrases import count
from ..weights.findings import Outcome
from ..weights.inventory import Weights
from .json_out import write_json
from .terminal import Terminal

if TYPE_CHECKING:  # each command loads only its own code
    from ..weights.diff.run import Diff
    from ..weights.scan.run import Scan
    from ..weights.verify import Verification

# Findings of one kind that are told in full. The rest get a line each.
MOST_IN_FULL = 10


def write_verification(result: "Verification", as_json: bool) -> None:
    weights, metrics = result.weights, result.metrics.values if result.metrics else None
    if as_json:
        return _json(
            result,
            healthy=result.verdict == Verdict.CLEAN,
            problems=[f.message for f in result.findings if f.severity == "fault" or f.missing_evidence],
            shards=result.shards,
            tensors=len(weights.tensors),
            tensor_elements=result.elements,
            dtype_tensor_counts=result.dtypes,
            finite_scanned_elements=result.scanned,
            terminal_metrics=metrics,
            **_source(weights),
        )
    out = Terminal()
    _findings(out, result, f"{count(len(weights.tensors), 'tensor')} in {count(result.shards, 'shard')}", weights.shown)
    if weights.tensors:
        dtypes = ", ".join(f"{number:,} {name}" for name, number in result.dtypes.items())
        out.line()
        out.line(f"{weights.format} · {count(result.elements, 'element')} · tensors: {dtypes}{_skipped(weights)}")
    if result.metrics and result.metrics.rows:
        out.heading(f"step {result.metrics.step}")
        _table(out, [[f"  {key}", _figure(value, 6)] for key, value in result.metrics.values.items()], left=2)
    return _checks(out, result)


def write_scan(result: "Scan", as_json: bool) -> None:
    weights = result.weights
    if as_json:
        totals = {"parameters": result.parameters, "tensor_elements": result.elements}
        return _json(result, **totals, **_source(weights), tensors=result.rows)
    out = Terminal()
    table = [
        [
            "tensor",
            "shape",
            "dtype",
            "min",
            "max",
            "mean",
            "std",
            "NaN",
            "Inf",
            "zero",
            "large",
            "first bad",
            "histogram",
        ]
    ]
    for row in result.rows:
        figures = [_figure(value, 4) for value in (row.min, row.max, row.mean, row.std)]
        counts = [f"{number:,}" for number in (row.nan, row.inf, row.zeros, row.large)]
        first = "-" if row.first_bad is None else str(list(row.first_bad))
        table.append([row.tensor, str(list(row.shape)), row.dtype, *figures, *counts, first, row.histogram])
    if result.rows:  # first, so that the verdict is what stays on the screen
        _table(out, table, left=3, styles=["bold", *("" if row.first_bad is None else "red" for row in result.rows)])
        out.line()
    _findings(out, result, f"no fault in {count(len(result.rows), 'tensor')}", weights.shown)
    out.line()
    out.line(f"{count(result.parameters, 'parameter')}{_skipped(weights)}")
    return _checks(out, result)


def write_diff(result: "Diff", as_json: bool) -> None:
    pairing = result.pairing
    if as_json:
        return _json(
            result,
            tensors_compared=result.compared,
            tensors_differing=result.differing,
            elements_compared=result.elements,
            only_in_a=pairing.only["A"],
            only_in_b=pairing.only["B"],
            not_compared=pairing.not_compared,
            tied=pairing.tied,
            ignored={"a": pairing.a.state, "b": pairing.b.state, "beside_model": pairing.ignored},
            a=_source(pairing.a.weights),
            b=_source(pairing.b.weights),
        )
    out = Terminal()
    _findings(out, result, f"the same bits in {count(result.compared, 'tensor')}", "")
    out.line()
    for side in (pairing.a, pairing.b):
        layout = ", Megatron's layout" if side.is_megatron else ""
        kind = side.weights.format or "unreadable"
        out.line(f"{side.label}  {side.weights.shown} ({kind}{layout}){_skipped(side.weights)}")
    tally = {
        "equal": result.compared - result.differing,
        "different": result.differing,
        "only in A": len(pairing.only["A"]),
        "only in B": len(pairing.only["B"]),
        "not compared": len(pairing.not_compared),
    }
    out.line("tensors: ", " · ".join(f"{number:,} {what}" for what, number in tally.items() if number) or "none")
    return _checks(out, result)


def _json(result: Outcome, **fields: Any) -> None:
    write_json(result.verdict, findings=result.findings, checks=result.checks, **fields)


def _source(weights: Weights) -> dict[str, Any]:
    return {"path": weights.shown, "format": weights.format or None, "skipped_entries": weights.skipped}


def _skipped(weights: Weights) -> str:
    return f" · non-tensor entries skipped: {weights.skipped:,}" if weights.skipped else ""


def _findings(out: Terminal, result: Outcome, clean: str, place: str) -> None:
    findings, seen = result.findings, Counter[str]()
    if result.verdict == Verdict.CLEAN:
        out.verdict(Verdict.CLEAN, clean, place)
    for number, finding in enumerate(findings):
        seen[finding.kind] += 1
        file = finding.file if finding.file and finding.file not in finding.title else ""
        if number == 0 and result.verdict != Verdict.CLEAN:
            out.verdict(result.verdict, finding.title, file)
        else:
            label = (finding.severity, "red" if finding.severity == "fault" else "yellow")
            out.line(label, "  ", finding.title, "    ", (file, "dim"))
        if seen[finding.kind] <= MOST_IN_FULL:
            out.sentences(finding.message)
    if max(seen.values(), default=0) > MOST_IN_FULL:
        out.line((f"--json has the details of all {len(findings):,} findings.", "dim"))


def _checks(out: Terminal, result: Outcome) -> None:
    for heading, ran in (("checked", True), ("not checked", False)):
        if checks := [check for check in result.checks if check.ran == ran]:
            out.heading(heading)
            _table(out, [[f"  {check.name}", check.detail or check.reason or ""] for check in checks], left=2)


def _table(out: Terminal, rows: list[list[str]], left: int, styles: list[str] | None = None) -> None:
    """The first `left` columns and the last one are text, and the others numbers."""
    widths = [min(100, max(map(len, column))) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        cells = [(str.ljust if at < left else str.rjust)(cell, widths[at]) for at, cell in enumerate(row[:-1])]
        out.line(("  ".join([*cells, row[-1]]), styles[number] if styles else ""))


def _figure(value: float | None, digits: int) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.{digits}g}"
