"""`--html`: one self-contained page with no script, whose size does not depend on the run's."""

from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count, shortened
from tapreport.analyze.result.result import Result

from .folding import Folds
from .page.heat import HeatSection
from .page.strip import StripSection
from .page.text import fitted
from .page.timelines import timeline_views
from .request_facts import lead_place

_MOST_FINDINGS = 40
_MOST_LINES = 40  # of facts, of checks, and of a table
_LONGEST_TEXT = 2000  # bytes


def write_html(result: Result, path: Path) -> None:
    page = _environment().get_template("page.html.j2").render(_variables(result))
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--html {path}: {error.strerror}") from None


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(shortened=shortened, counted=count)
    return environment


def _finalize(value: object) -> object:
    """Every text that the template prints passes through here, before it is escaped."""
    return fitted(value, _LONGEST_TEXT) if isinstance(value, str) and not isinstance(value, Markup) else value


def _variables(result: Result) -> dict[str, Any]:
    strip = StripSection(result.strip) if result.strip else None
    folded = Folds(_MOST_FINDINGS, strip.watch(result.findings) if strip else result.findings)
    folds, hidden = folded.shown, folded.hidden
    listed = [each.first for each in folds]
    charts = [chart for chart in (HeatSection(result.heat, listed) if result.heat else None, strip) if chart]
    root = listed[0] if result.first_fault else None
    # Every chart marks the finding, and the link goes to the first that has a cell for it.
    links = [next(filter(None, [chart.link(each, each is root) for chart in charts]), None) for each in listed]
    leads = list(islice(result.leads(), _MOST_FINDINGS))
    timelines, more_requests = timeline_views(result.timelines, listed, leads) if result.timelines else ([], 0)
    other_runs = {"other runs, not read": ", ".join(result.other_runs)} if result.other_runs else {}
    limit = [Coverage("limit", False, reason=result.limit)] if result.limit else []
    return {
        "result": result,
        "root": root,
        "facts": list({**result.facts, **other_runs}.items()),
        "charts": [chart.view() for chart in charts],
        "findings": list(zip(folds, links, strict=True)),
        "more_findings": hidden,
        "leads": [(lead, lead_place(lead)) for lead in leads],
        "more_leads": sum(1 for _ in result.leads()) - len(leads),
        "timelines": timelines,
        "more_requests": more_requests,
        "checked": [check for check in result.checks if check.ran],
        "not_checked": [check for check in result.checks if not check.ran] + limit,
        "most_lines": _MOST_LINES,
    }
