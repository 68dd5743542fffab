"""Folds findings that repeat, so that a long run's report stays short."""

from collections.abc import Iterable
from dataclasses import dataclass

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count

_MOST_COUNTED = 1000  # requests, for each fold


@dataclass
class Fold:
    """Findings that say the same of different steps or requests."""

    first: Finding
    last: Finding
    times: int
    reqs: set[str | None]

    @classmethod
    def of(cls, finding: Finding) -> "Fold":
        return cls(finding, finding, 1, {finding.req})

    def add(self, finding: Finding) -> None:
        self.last, self.times = finding, self.times + 1
        if len(self.reqs) < _MOST_COUNTED:
            self.reqs.add(finding.req)

    @property
    def repeats(self) -> str:
        """For example "41 more times in 3 requests, up to step 320". Empty for a single finding."""
        if self.times == 1:
            return ""
        reqs = f" in {count(len(self.reqs), 'request')}" if len(self.reqs) > 1 else ""
        more = " or more" if len(self.reqs) == _MOST_COUNTED else ""
        until = "" if self.last.step is None else f", up to step {self.last.step}"
        return f"{count(self.times - 1, 'more time')}{reqs}{more}{until}"


class Folds:
    """The first `most` folds, and how many findings belong to none of them."""

    def __init__(self, most: int, findings: Iterable[Finding] = ()) -> None:
        self._most, self.hidden = most, 0
        self._folds: dict[object, Fold] = {}
        for finding in findings:
            self.add(finding)

    def add(self, finding: Finding) -> None:
        # With no step, only the message tells two findings apart.
        key = finding.title, finding.severity, finding.rank, finding.message if finding.step is None else None
        if key in self._folds:
            self._folds[key].add(finding)
        elif len(self._folds) < self._most:
            self._folds[key] = Fold.of(finding)
        else:
            self.hidden += 1

    @property
    def shown(self) -> list[Fold]:
        return list(self._folds.values())
