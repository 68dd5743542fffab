"""What every check is given, and what it gives back."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, Generic, TypeVar

import numpy as np

from tapreport.analyze.reader.checkpoints import CheckpointOrder
from tapreport.analyze.reader.foreign import Record
from tapreport.analyze.reader.runs import Run
from tapreport.analyze.reader.stream import RankStream, StepGroup
from tapreport.analyze.result.charts import HeatMap
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.kinds import advice_for
from tapreport.analyze.result.store import ResultStore
from tapreport.tap.format.audit import AuditRecord, Event
from tapreport.tap.format.records import AbruptEnd, Header, Step
from tapreport.tap.format.types import Flags
from tapreport.tap.format.weights import WeightsRecord

R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Context(Generic[R]):
    run: Run
    streams: dict[int, RankStream[R]]
    store: ResultStore
    req: str = ""
    all_pairs: bool = False
    heat: HeatMap | None = None  # with `--html`: a check that measures rows draws on it, in `order`
    other_runs: Sequence[Run] = ()
    among: Container[str] | None = None  # the requests that a search found
    is_live: bool = False  # the run is still being written, so `Check.finish` is called each time that it pauses

    @cached_property
    def order(self) -> CheckpointOrder:
        return CheckpointOrder(self.run.headers)

    @cached_property
    def engine(self) -> str:
        """Whose flags the advice names. A tap that does not say is from vLLM."""
        return (self.run.header and self.run.header.engine_name) or "vllm"

    def draw_identical(self, pos: int, steps: dict[int, Step], row: int) -> None:
        """Puts a row on the heat map that has the same bits as what it was compared with."""
        if self.heat:
            taken = [self.order.spread(rank, step.fingerprints.hashes[row] != 0, False) for rank, step in steps.items()]
            self.heat.add_identical(pos, reduce(np.logical_or, taken))

    @cached_property
    def chooses(self) -> bool:
        """Whether some requests are left out."""
        return bool(self.req) or self.among is not None

    def selects(self, req: str) -> bool:
        return self.req in req and (self.among is None or req in self.among)

    def wanted(self, step: Step) -> Flags:
        """For each of the step's requests, whether it is selected."""
        if not self.chooses:
            return _all(len(step.reqs))
        if self._last_wanted.get("reqs") != step.reqs:  # every check asks, and the next step mostly has the same
            self._last_wanted.update(reqs=step.reqs[:], flags=np.array(list(map(self.selects, step.reqs)), bool))
        return np.asarray(self._last_wanted["flags"])

    @cached_property
    def _last_wanted(self) -> dict[str, Any]:
        return {}

    def wanted_tokens(self, step: Step) -> int:
        return int(step.counts[self.wanted(step)].sum()) if self.chooses else len(step.tokens)

    def wanted_rows(self, step: Step) -> int:
        """How many of the rows that have fingerprints are selected."""
        return int(self.wanted(step)[step.row_to_req].sum()) if self.chooses else len(step.rows)


@lru_cache(1024)
def _all(count: int) -> Flags:
    flags = np.ones(count, bool)
    flags.flags.writeable = False
    return flags


def batches(group: StepGroup[Step]) -> list[tuple[Step, list[int]]]:
    """The ranks in groups that differ only in their fingerprints, so that the rest is checked once for each group."""
    groups: list[tuple[Step, list[int]]] = []
    for rank, step in group.records.items():
        if groups and groups[-1][0].shares_batch(step):
            groups[-1][1].append(rank)
        else:
            groups.append((step, [rank]))
    return groups


class Check(Generic[R]):
    """Sees each step once, a replica at a time, and adds its findings to the store."""

    def __init__(self, context: Context[R]) -> None:
        self.context = context
        self.rows = 0

    def report(self, finding: Finding, checkpoint_index: int | None = None, after: str | None = None) -> None:
        """The last two arguments order it within its step: see `order_in_step`."""
        if self.context.among is not None and finding.req and not any(map(self.context.selects, _named(finding))):
            return
        if finding.severity == "fault" and not finding.next:
            finding = Finding.from_fields(vars(finding) | {"next": advice_for(finding.kind, self.context.engine)})
        self.context.store.add_finding(finding, checkpoint_index, after)

    def warm_up(self, group: StepGroup[R]) -> None:
        """Sees the step just before `--steps`, which is not to be judged."""

    def on_step(self, group: StepGroup[R]) -> None:
        raise NotImplementedError

    def on_audit(self, rank: int, record: AuditRecord) -> None:
        """Sees a final audit, after `on_step` of the step before it, and before the next."""

    def on_weights(self, rank: int, record: WeightsRecord) -> None:
        """Sees a record of the weights, in the same order."""

    def on_abrupt_end(self, rank: int, end: AbruptEnd) -> None:
        """Sees that the rank's engine crashed or was killed, after its last step."""

    def finish(self) -> None:
        """Called when every replica has been read. More steps may follow only if the context `is_live`."""

    def caveat(self) -> str | None:
        """What the headline must say even of a clean run."""
        return None

    def coverage(self) -> list[Coverage]:
        raise NotImplementedError


def _named(finding: Finding) -> list[str]:
    """Every request that it names, among other texts."""
    in_evidence = (item for value in finding.evidence.values() if isinstance(value, list) for item in value)
    names = finding.req, finding.other_req, *(finding.victims or ()), *in_evidence
    return [name for name in names if isinstance(name, str)]


class Reported:
    """What has been reported of each live request, so that a fault that persists is reported once."""

    def __init__(self) -> None:
        self._said: dict[str, set[object]] = {}

    def update(self, group: StepGroup[Step]) -> None:
        for req in group.first_rank.finished:
            self._said.pop(req, None)

    def has(self, req: str, what: object = None) -> bool:
        return what in self._said.get(req, ())

    def is_new(self, req: str, what: object = None) -> bool:
        """Also marks it as said."""
        new = not self.has(req, what)
        self._said.setdefault(req, set()).add(what)
        return new


def deeper(header: Header) -> str | None:
    """The advice for a fault that lies somewhere between two checkpoints."""
    return None if header.level == "deep" else "record with VLLM_TAP=deep to see inside the layer"


def finding_of(event: Event, title: str, message: str, **fields: Any) -> Finding:
    where: dict[str, Any] = {
        "step": event.since,
        "req": event.req or None,
        "pos": event.pos,
        "other_req": event.other_req,
    }
    return Finding(event.kind, "fault" if event.is_fault else "note", title, message, **(where | fields))
