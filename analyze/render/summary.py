"""What the text and the page both say of a report as a whole."""

from ..findings import Coverage, Verdict
from ..phrases import count, ranks_named, steps_named
from ..report import Report
from ..runs import Run


def limit(report: Report) -> Coverage:
    """What no check of one run can see."""
    unseen = "finite values that are wrong alike on every rank and twin"
    remedy = ": try `tapreport reference` or `diff`" if report.run and report.run.header else ""
    return Coverage("limit", False, reason=unseen + remedy)


def headline(report: Report) -> str:
    if cause := report.cause:
        return cause.title if report.verdict is Verdict.FAULT else f"no fault was found, but {cause.title}"
    if report.verdict is Verdict.CLEAN:
        ran = sum(check.ran for check in report.checks)
        return f"{count(ran, 'check')} found no fault in {count(report.span.count, 'step')}"
    return "nothing to check"


def run_summary(run: Run) -> str:
    header = run.header
    facts = [header.model, header.dtype, header.level] if header else ["glm53"]
    if header and (version := header.versions.get("vllm")):
        facts.append(f"vLLM {version}")
    return " · ".join([*facts, ranks_named(sorted(run.pieces))])


def steps_read(report: Report) -> str:
    span = report.span
    return "no steps" if span.first is None or span.last is None else steps_named(span.first, span.last)
