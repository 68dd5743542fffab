"""Lays out the page and writes it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import InputError
from ...findings import Coverage, Finding, Verdict
from ...phrases import count, shortened
from ..folding import Fold, fold
from ..terminal import place_of
from .content import Page
from .heat import HeatSection
from .markup import Content, Markup, tag
from .strip import StripSection
from .style import STYLE
from .timelines import draw_timelines

_MOST_FINDINGS = 40
_MOST_LINES = 40  # of facts, and of checks
# The policy makes the browser refuse any script or request, whatever a request id holds.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    f"<style>{STYLE}</style>"
)
_FOOTER = "Made by tapreport. This page holds request ids, prompts and tokens: read it before you share it."


def write_page(path: Path, page: Page) -> None:
    text = f"<!doctype html>\n{_document(page)}\n"
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--html {path}: {error.strerror}") from None


def _document(page: Page) -> Markup:
    strip = StripSection(page.strip) if page.strip else None
    folds, hidden = fold(strip.watch(page.findings) if strip else page.findings, _MOST_FINDINGS)
    listed = [each.first for each in folds]
    heat = HeatSection(page.heat, listed) if page.heat else None
    charts = [chart for chart in (heat, strip) if chart]
    root = listed[0] if listed and page.verdict is Verdict.FAULT else None
    # Every chart marks the finding, and the link goes to the first that has a cell for it.
    links = [next(filter(None, [chart.link(each, each is root) for chart in charts]), None) for each in listed]
    body = [
        _verdict(page, root, links[0] if root else None),
        [chart.draw() for chart in charts],
        _findings(folds, links, hidden),
        draw_timelines(page, listed),
        _coverage(page.checks),
        tag("footer", _FOOTER, css="quiet"),
    ]
    title = tag("title", f"{page.verdict.name}: {page.headline}")
    return tag("html", tag("head", _HEAD, title), tag("body", tag("main", body)), lang="en")


def _verdict(page: Page, root: Finding | None, link: str | None) -> Markup:
    badge = tag("span", page.verdict.name, css=f"badge {page.verdict.name.lower()}", id="verdict")
    place = tag("a", place_of(root), href=link, css="place") if root else None
    facts = list(page.facts.items())[:_MOST_LINES]
    return tag(
        "header",
        tag("h1", badge, " ", page.headline, " ", place),
        _explanation(root) if root else None,
        tag("dl", (tag("div", tag("dt", shortened(name, 80)), tag("dd", fact)) for name, fact in facts), css="facts"),
    )


def _explanation(finding: Finding) -> Content:
    return tag("p", finding.message), tag("p", "next: ", tag("code", finding.next)) if finding.next else None


def _findings(folds: list[Fold], links: list[str | None], hidden: int) -> Content:
    items = [
        tag(
            "li",
            tag("span", each.first.severity, css=f"badge {each.first.severity}"),
            " ",
            tag("a", shortened(each.first.title, 200), " ", tag("span", place_of(each.first), css="place"), href=link),
            _explanation(each.first),
            tag("p", f"{each.repeats}.", css="quiet") if each.repeats else None,
        )
        for each, link in zip(folds, links, strict=True)
    ]
    rest = tag("p", f"{count(hidden, 'more finding')}: --json lists them all.", css="quiet") if hidden else None
    return tag("section", tag("h2", "Findings"), tag("ol", items), rest, id="findings") if items else None


def _coverage(checks: Sequence[Coverage]) -> Iterator[Markup]:
    for heading, ran in (("Checked", True), ("Not checked", False)):
        lines = [(check.name, check.detail or check.reason) for check in checks if check.ran is ran]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [("", f"{len(lines) - _MOST_LINES:,} more: --json lists them all")]
        rows = [(tag("dt", name), tag("dd", text)) for name, text in lines]
        if rows or ran:
            yield tag("section", tag("h2", heading), tag("dl", rows, css="checks") if rows else tag("p", "Nothing."))
