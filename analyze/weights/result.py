"""What the results of the weights commands share."""

from typing import Any

from tapreport.analyze.result.finding import Coverage, Finding, by_severity
from tapreport.analyze.result.result import Result
from tapreport.analyze.result.verbosity import EVERY_TITLE

from .inventory import Weights


def weights_result(findings: list[Finding], checks: list[Coverage], **presentation: Any) -> Result:
    """Every finding is listed, as each names another tensor or file."""
    return Result(by_severity(findings), checks, verbosities=(EVERY_TITLE,), **presentation)


def source_fields(weights: Weights) -> dict[str, Any]:
    return {"path": weights.shown, "format": weights.format or None, "skipped_entries": weights.skipped}


def skipped_entries(weights: Weights) -> str:
    return f" · non-tensor entries skipped: {weights.skipped:,}" if weights.skipped else ""


def figure(value: float | None, digits: int) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"
