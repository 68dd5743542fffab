"""What a command returns, and the one rule that turns findings into a verdict."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .finding import Coverage, Finding, Verdict
from .verbosity import FOLDED, Verbosity

if TYPE_CHECKING:  # they bring numpy and SQLite, which `--help` does without
    from .charts import HeatMap, Strip
    from .timelines import Lead, Timelines


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    text_columns: int = 1  # the columns after these hold numbers, except for each row's last
    marked: frozenset[int] = frozenset()  # the rows that show a fault
    above_verdict: bool = False  # for a long table, so that the verdict stays on the screen


@dataclass(frozen=True)
class Result:
    findings: Iterable[Finding]  # faults first, the likeliest root cause at the head. It is read more than once.
    checks: Sequence[Coverage]
    required: tuple[str, ...] = ()  # the checks that must have run for it to be clean. By default, any one.

    # Around the verdict
    if_clean: str = "no fault was found"
    if_unchecked: str = "nothing to check"  # when no finding says why it is inconclusive
    hedge: str = ""  # comes before the title of the finding that makes it inconclusive
    clean_place: str = ""
    remarks: Sequence[str] = ()
    next_if_clean: str | None = None
    limit: str | None = None  # what this command can never see

    # About the input
    facts: Mapping[str, str] = field(default_factory=dict)
    details: Sequence[str] = ()  # the first to be left out when space is short
    other_runs: Mapping[str, str] = field(default_factory=dict)  # by id: those that were not read
    tables: Sequence[Table] = ()
    timelines: "Timelines | None" = None
    leads: "Callable[[], Iterable[Lead]]" = tuple
    heat: "HeatMap | None" = None
    strip: "Strip | None" = None

    # For one renderer each
    sections: Mapping[str, Iterable[str]] | None = None  # text: list findings by section, each with these extra lines
    verbosities: Sequence[Verbosity] = (FOLDED,)  # text: the first that fits the screen is used, or else the last
    fields: Mapping[str, Any] = field(default_factory=dict)  # JSON: the keys after verdict, findings and checks
    is_redacted: bool = False  # page: it needs no warning that it holds prompts

    @cached_property
    def cause(self) -> Finding | None:
        """The finding that decides the verdict: the first fault, or else the first gap in the evidence."""
        return next((finding for finding in self.findings if finding.decides), None)

    @cached_property
    def verdict(self) -> Verdict:
        if self.cause:
            return Verdict.FAULT if self.cause.severity == "fault" else Verdict.INCONCLUSIVE
        ran = {check.name for check in self.checks if check.ran}
        return Verdict.CLEAN if ran and ran.issuperset(self.required) else Verdict.INCONCLUSIVE

    @property
    def first_fault(self) -> Finding | None:
        return self.cause if self.verdict is Verdict.FAULT else None

    @property
    def headline(self) -> str:
        if self.cause:
            return self.cause.title if self.first_fault else self.hedge + self.cause.title
        return self.if_clean if self.verdict is Verdict.CLEAN else self.if_unchecked

    @property
    def next(self) -> str | None:
        if self.cause:
            return self.cause.next
        return self.next_if_clean if self.verdict is Verdict.CLEAN else None
