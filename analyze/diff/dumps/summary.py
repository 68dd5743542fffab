"""A comparison of two dumps as a `Result`."""

from typing import Any

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.result import Result, Table
from tapreport.tap.format.records import Uncovered

from .measure import Measure

CAVEAT = "Prefill is a second opinion, not ground truth: either side can be wrong, and a fault in both does not show."


def comparison_result(
    findings: list[Finding],
    rel: float | None,
    rows: list[dict[str, Any]],
    measures: list[Measure],
    skipped: list[Uncovered],
) -> Result:
    """`rel` is None if the noise floor judged it."""
    bound, compared = "the noise" if rel is None else f"{rel:g}", count(len(measures), "checkpoint")
    ran = Coverage.of("compare", int(bool(measures)), f"{compared} of one row", "no checkpoint could be compared")
    first_bad = findings[0].checkpoint if findings else None
    return Result(
        findings,
        [ran, *(Coverage("checkpoints", False, reason=f"{each.what}: {each.why}") for each in skipped)],
        if_clean=f"{len(measures)} checkpoints agree within {bound}",
        clean_place=f"position {rows[0]['pos']}",
        remarks=[CAVEAT],
        facts={
            f"row {label}": " · ".join(f"{name} {value}" for name, value in row.items() if value is not None)
            for label, row in zip("AB", rows, strict=True)
        },
        tables=[_table(measures, rel is None, {first_bad: f"<- first above {bound}"})] if measures else [],
        fields={
            "rel": rel,
            "rows": rows,
            "checkpoints": measures,
            "not_compared": [{"what": each.what, "why": each.why, "layer": each.layer} for each in skipped],
            "caveat": CAVEAT,
        },
    )


def _table(measures: list[Measure], with_floor: bool, marks: dict[str | None, str]) -> Table:
    rows = []
    for each in measures:
        mark = marks.get(each.checkpoint, "")
        if each.integer:
            rows.append([each.checkpoint, f"{each.differing} of {each.elements} entries differ  {mark}"])
            continue
        figures = [f"{each.max_abs:.3g}", f"{each.rel:.3g}", f"{each.cosine:.6f}", f"{each.peak:.3g}"]
        figures += [] if each.noise is None else [f"{each.noise:.3g}"]
        rows.append([each.checkpoint, *figures, f"{each.nonfinite} non-finite  {mark}" if each.nonfinite else mark])
    header = ["checkpoint", "max abs", "rel error", "cosine", "max |B|", *["floor"] * with_floor, ""]
    return Table("", rows, header, marked=frozenset(row for row, each in enumerate(measures) if each.above))
