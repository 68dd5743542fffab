"""Follows one run's replicas."""

import time
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from tapreport.analyze.checks.live_weights import LiveWeightsCheck
from tapreport.analyze.checks.twins import TwinCheck
from tapreport.analyze.reader.catalog import Catalog
from tapreport.analyze.reader.runs import Run
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Finding
from tapreport.tap.format.records import Step

from .follower import ReplicaFollower
from .live_checks import LiveChecks

_PATIENCE = 30.0  # seconds, for a rank whose file is behind
_SCOUT_AFTER = 0.3  # seconds
_MOST_BACKLOG = 32 << 20  # bytes of a rank that were written before the watch began


class _TwinsAcrossReplicas(TwinCheck):
    """Replicas get new weights one by one, so their steps in turn tell nothing of what a cache was computed with."""

    def on_step(self, group: StepGroup[Step]) -> None:
        if not group.first_rank.weight_version:
            super().on_step(group)


class RunWatch:
    """While a replica waits for a rank, a scout checks the ranks that are ahead, so that their faults do not wait."""

    def __init__(self, catalog: Catalog, run: Run, firsts: dict[int, int], report: Callable[[Finding], None]) -> None:
        """`firsts` has the step to start at, by each replica's first rank."""
        self._catalog, self._run, self._report, self._firsts = catalog, run, report, firsts
        self.followers: dict[int, ReplicaFollower] = {}
        self._scouts: dict[int, ReplicaFollower] = {}
        self._behind_since: dict[int, float] = {}
        self._streams: ChainMap[int, Any] = ChainMap()
        self._across: list[LiveChecks] = []
        if len(run.replicas) > 1:
            checks = _TwinsAcrossReplicas, LiveWeightsCheck
            self._across.append(LiveChecks(run, cast(dict[int, Any], self._streams), checks, self._report_if_deciding))
        self.active = time.monotonic()  # when it last had a step
        self.update(run)

    def update(self, run: Run) -> None:
        self._run = run
        for each in self._across:
            each.update(run)
        for ranks in run.replicas:
            if ranks[0] not in self.followers and not run.segments.keys().isdisjoint(ranks):
                first = self._firsts.get(ranks[0], 1)
                self.followers[ranks[0]] = own = ReplicaFollower(
                    self._catalog, run, ranks, first, _PATIENCE, self._report
                )
                own.also = self._across
                self._streams.maps.append(own.streams)
        for follower in (*self.followers.values(), *self._scouts.values()):
            follower.update(run)

    def advance(self, seconds: float) -> bool:
        """Returns whether more steps are ready."""
        has_more = False
        for replica, follower in self.followers.items():
            last, share = follower.last, seconds / len(self.followers)
            is_busy = follower.advance(time.monotonic() + share)
            self._send_or_recall_scout(replica, follower, is_busy)
            if scout := self._scouts.get(replica):
                is_busy |= scout.advance(time.monotonic() + share)
            has_more |= is_busy
            self.active = time.monotonic() if follower.last != last else self.active
        for each in self._across:
            each.ask()
        return has_more

    def close(self) -> None:
        for each in self._across:
            each.ask(is_last=True)
        for follower in (*self.followers.values(), *self._scouts.values()):
            follower.close()

    def _send_or_recall_scout(self, replica: int, follower: ReplicaFollower, is_busy: bool) -> None:
        written, scout = follower.waiting_step_time, self._scouts.get(replica)
        if is_busy or written is None or 0 <= time.time() - written < _SCOUT_AFTER:
            self._behind_since.pop(replica, None)
            if scout and follower.last >= scout.last:
                self._scouts.pop(replica).close()
        elif not scout and time.monotonic() - self._behind_since.setdefault(replica, time.monotonic()) >= _SCOUT_AFTER:
            start = self._catalog, self._run, follower.ranks, max(follower.last + 1, self._firsts.get(replica, 1))
            self._scouts[replica] = ReplicaFollower(*start, 0, self._report_if_fault)

    def _report_if_fault(self, finding: Finding) -> None:
        if finding.severity == "fault":
            self._report(finding)

    def _report_if_deciding(self, finding: Finding) -> None:
        if finding.decides:
            self._report(finding)


def recent_steps(run: Run) -> dict[int, int]:
    """By each replica's first rank: where to start in a run that has a history, so as to reach its present soon."""
    firsts = {}
    for ranks in run.replicas:
        starts = [1]
        for segments in (run.segments[rank] for rank in ranks if rank in run.segments):
            start, size = None, 0
            for segment in reversed(segments):
                with suppress(OSError):
                    size += segment.path.stat().st_size
                if start and size > _MOST_BACKLOG:
                    break
                start = segment.header
            starts.append(start.first_step if start else 1)
        firsts[ranks[0]] = max(starts)
    return firsts
