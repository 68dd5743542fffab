"""What each command says of the recordings, a request at a time."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fixtures.faults import Fault
from tapreport.analyze.checks.query import Query
from tapreport.analyze.checks.run import build_report
from tapreport.analyze.diff.align import Alignment
from tapreport.analyze.diff.comparison import RunComparison
from tapreport.analyze.diff.judge import Diff
from tapreport.analyze.diff.recording import Recording, Source
from tapreport.analyze.reader.runs import open_tap
from tapreport.analyze.reader.stream import RankStream
from tapreport.analyze.reference.judge import reference_gap
from tapreport.analyze.result.finding import Finding, by_severity
from tapreport.tap.format.records import Step
from tapreport.tap.format.roles import layer_in_name
from tapreport.tap.format.step_range import StepRange
from tapreport.tap.messages.step import RowSelection
from tapreport.tap.writer.twin_splits import TwinSplits


@dataclass(frozen=True)
class Outcome:
    """The findings that rule out a clean verdict, by request."""

    findings: dict[str, list[Finding]]
    rows: int = 0

    def count(self, severity: str) -> int:
        return sum(own[0].severity == severity for own in self.findings.values() if own)


def name_of(req: str | None) -> str:
    """Without the suffix that vLLM adds."""
    return (req or "").rpartition("-")[0]


def against_twins(tap: Path) -> Outcome:
    """`tapreport DIR`. Both twins of a finding count as the one that is a victim, or else as its `req`."""
    result, found = build_report(tap, Query()), defaultdict(list)
    for finding in (finding for finding in result.findings if finding.decides):
        found[max(map(name_of, (finding.req, finding.other_req)), key=lambda name: "victim" in name)].append(finding)
    return Outcome(found, next(check.rows for check in result.checks if check.name == "pairs"))


def alerted(tap: Path) -> list[set[str]]:
    """The twins for which the writer prints an alert. It judges each step alone, and at `guard` nothing else does."""
    run, none = open_tap(tap).runs[-1], np.zeros(0, np.int64)
    assert run.header
    splits, selection = TwinSplits(run.header), RowSelection(none, none, none > 0)
    steps: RankStream[Step] = RankStream(run.segments[0], StepRange())
    events = [event for step, _ in steps for event in splits.on_step(step, selection).events]
    return [{name_of(event.req), name_of(event.other_req)} for event in events]


def against(
    good: Path, bad: Path, reqs: list[str] | None, served: Path | None = None, together: bool = False
) -> Outcome:
    """`diff`, or `reference` given its tap in the `served` dtype.

    Unless `together`, each of `reqs` is judged alone, as by `--req`.
    """
    sides = Recording(Source(good), "good"), Recording(Source(bad), "bad")
    rounded = served and Recording(Source(served), "served")
    names = np.array([name_of(req) for req in sides[1].reqs])[sides[1].rows["req"]]
    found, rows = defaultdict[str, list[Finding]](list), 0
    together |= reqs is None
    for group in [reqs] if together else [[req] for req in reqs or ()]:
        pairs = Alignment.of(*sides, among=None if group is None else np.isin(names, group))
        comparison = RunComparison.of(pairs, reference_gap(pairs, rounded) if rounded else None)
        for finding in by_severity(Diff.of(comparison, "mismatch", None, "").findings):
            found[name_of(finding.req)] += [finding] * finding.decides
        rows += len(pairs.rows)
    return Outcome(found, rows)


def names_the_layer(finding: Finding, fault: Fault, layers: int) -> bool:
    """At `light`, a fault in one layer first shows in the next layer's cache row."""
    if finding.checkpoint is None:
        return False
    layer = layers if finding.layer is None else finding.layer
    if finding.checkpoint.endswith((".kv", "final")) and (finding.last_good or ".kv").endswith(".kv"):
        return layer == fault.layer + 1 and layer_in_name(finding.last_good) in (fault.layer, None)
    return layer == fault.layer
