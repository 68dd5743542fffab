"""A diff as a page."""

from itertools import chain, islice

from ..charts import HeatMap
from ..diff.departures import TOGETHER
from ..diff.floor import STORAGE_ERROR
from ..diff.recording import Recording
from ..diff.result import Diff
from .page import Page
from .page.timelines import MOST_REQUESTS
from .summary import run_summary

_RUN = 8  # the heat map's bound is the one for this many neighbouring rows


def describe(recording: Recording) -> str:
    header = recording.header
    if "vllm" not in header.versions and (version := header.versions.get("transformers")):
        return f"{header.model} · {header.dtype} · {header.level} · transformers {version}"
    return f"{recording.run.id} · {run_summary(recording.run)}"


def page_of(result: Diff) -> Page:
    good, bad = result.comparison.pairs.good, result.comparison.pairs.bad
    facts = {side.label: describe(side) for side in (bad, good)}
    facts |= {setting.name: f"{setting.good} → {setting.bad}" for setting in result.settings}
    named = (finding.req for finding in result.findings if finding.req in bad.admissions)
    reqs = dict.fromkeys(chain(filter(None, named), islice(bad.scratch.requests(bad.source.req), MOST_REQUESTS)))
    return Page(
        result.verdict,
        result.headline,
        result.findings,
        result.checks,
        facts,
        _heat(result),
        bad.strip,
        map(bad.scratch.timeline, reqs),
        sum(1 for _ in bad.scratch.requests(bad.source.req)),
        result.decode,
    )


def _heat(result: Diff) -> HeatMap:
    comparison, pairs = result.comparison, result.comparison.pairs
    caption = (
        f"{pairs.bad.label.capitalize()} against {pairs.good.label}. The noise is what a run of {_RUN} rows may reach, "
        "and a lone row may go beyond it."
    )
    heat = HeatMap(pairs.checkpoints, caption)
    bounds = comparison.bounds(TOGETHER[_RUN]) + STORAGE_ERROR
    for pos, apart, bound in zip(pairs.rows["pos"].tolist(), comparison.distances.apart, bounds, strict=True):
        heat.add(pos, apart, bound)
    return heat
