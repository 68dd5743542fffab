"""Hands a run's records to its checks."""

from collections.abc import Iterable
from typing import Any

from tapreport.analyze.reader.stream import BetweenSteps, StepGroup
from tapreport.tap.format.audit import AuditRecord
from tapreport.tap.format.records import AbruptEnd

from .base import Check, Context


class CheckRunner:
    def __init__(self, context: Context[Any], checks: Iterable[type[Check[Any]]]) -> None:
        self.checks = [check(context) for check in checks]

    def warm_up(self, group: StepGroup[Any]) -> None:
        for check in self.checks:
            check.warm_up(group)

    def on_step(self, group: StepGroup[Any]) -> None:
        for check in self.checks:
            check.on_step(group)

    def on_between_steps(self, rank: int, record: BetweenSteps) -> None:
        for check in self.checks:
            if isinstance(record, AuditRecord):
                check.on_audit(rank, record)
            elif isinstance(record, AbruptEnd):
                check.on_abrupt_end(rank, record)
            else:
                check.on_weights(rank, record)
