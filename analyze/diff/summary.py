"""A diff as a `Result`."""

from dataclasses import replace

from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.result import Result, Table
from tapreport.analyze.result.timelines import Timelines

from .judge import Diff
from .recording import Recording


def diff_result(diff: Diff, with_heat: bool = False) -> Result:
    good, bad = diff.good, diff.bad
    clock = bad.store.clock
    settings = [[f"{setting.name}: {setting.good} -> {setting.bad}"] for setting in diff.settings]
    return Result(
        [replace(each, time=each.time or clock.time_of(each.rank, each.step)) for each in diff.findings],
        diff.checks,
        required=("rows",),
        if_clean=f"{bad.label} matches {good.label} in {count(diff.covered, 'row')}{diff.caveat}",
        if_unchecked=f"nothing to compare: {diff.checks[0].reason}",
        hedge="no fault is certain, but ",
        facts={side.label: _summary(side) for side in (bad, good)},
        tables=[Table(f"settings that differ  ({good.label} -> {bad.label})", settings)] if settings else [],
        timelines=Timelines(bad.store.requests, bad.source.req, diff.decode),
        heat=diff.heat if with_heat else None,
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
