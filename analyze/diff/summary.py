"""A diff as a `Result`."""

from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.result import Result, Table
from tapreport.analyze.result.timelines import Timelines
from tapreport.tap.noise.floor import STORAGE_ERROR
from tapreport.tap.noise.limits import TOGETHER

from .judge import Diff
from .recording import Recording

_RUN = 8  # the heat map's bound is the one for this many neighbouring rows


def diff_result(diff: Diff, with_heat: bool = False) -> Result:
    pairs = diff.comparison.pairs
    good, bad = pairs.good, pairs.bad
    settings = [[f"{setting.name}: {setting.good} -> {setting.bad}"] for setting in diff.settings]
    return Result(
        diff.findings,
        diff.checks,
        required=("rows",),
        if_clean=f"{bad.label} matches {good.label} in {count(pairs.covered, 'row')}{diff.caveat}",
        if_unchecked=f"nothing to compare: {diff.checks[0].reason}",
        hedge="no fault is certain, but ",
        facts={side.label: _summary(side) for side in (bad, good)},
        tables=[Table(f"settings that differ  ({good.label} -> {bad.label})", settings)] if settings else [],
        timelines=Timelines(bad.store, bad.source.req, diff.decode),
        heat=_heat(diff) if with_heat else None,
        strip=bad.strip,
        fields={
            "settings": diff.settings,
            "good": good.run.describe(),
            "bad": bad.run.describe(),
            "logprobs": diff.logprob_diff.to_json(),
        },
    )


def _summary(recording: Recording) -> str:
    """The run id of a reference means nothing to the user."""
    run = recording.run
    return run.summary if recording.header.engine_name == "transformers" else f"{run.id} · {run.summary}"


def _heat(diff: Diff) -> HeatMap:
    comparison, pairs = diff.comparison, diff.comparison.pairs
    caption = (
        f"{pairs.bad.label.capitalize()} against {pairs.good.label}. The noise is what a run of {_RUN} rows may reach, "
        "and a lone row may go beyond it."
    )
    heat = HeatMap(pairs.checkpoints, caption)
    bounds = comparison.bounds(TOGETHER[_RUN]) + STORAGE_ERROR
    for pos, distance, bound in zip(pairs.rows["pos"].tolist(), comparison.distances.distance, bounds, strict=True):
        heat.add(pos, distance, bound)
    return heat
