"""The report as a page."""

from itertools import chain, islice

from ..report import Report
from .page import Page
from .page.timelines import MOST_REQUESTS
from .summary import headline, limit, run_summary, steps_read


def page_of(report: Report) -> Page:
    scratch, run = report.scratch, report.run
    named = (req for finding in islice(scratch.findings(), 100) for req in (finding.req, finding.other_req) if req)
    reqs = dict.fromkeys(chain(named, islice(scratch.requests(report.query.req), MOST_REQUESTS)))
    facts = {"run": f"{run.id} · {run_summary(run)}", "read": steps_read(report)} if run else {}
    if report.other_runs:
        facts["other runs, not read"] = ", ".join(other.id for other in reversed(report.other_runs))
    return Page(
        report.verdict,
        headline(report),
        report.findings(),
        [*report.checks, limit(report)],
        facts,
        report.heat,
        report.strip,
        map(scratch.timeline, reqs),
        sum(1 for _ in scratch.requests(report.query.req)),
        report.decode,
    )
