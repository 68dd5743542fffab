"""What differs between our format and another recorder's: the checks, and where the tokens are."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

from tapreport.analyze import checks
from tapreport.analyze.reader.foreign import ForeignFormat
from tapreport.analyze.reader.runs import Run
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.reader.timelines import store_tokens
from tapreport.analyze.result.request_store import RequestStore
from tapreport.analyze.result.store import ResultStore

from .base import Check

TokenReader = Callable[[ResultStore, StepGroup[Any]], None]


class CheckedFormat(ForeignFormat, Protocol):
    """Another recorder's format, with its own checks."""

    @property
    def checks(self) -> Sequence[type[Check[Any]]]: ...

    def store_tokens(self, store: RequestStore, group: StepGroup[Any]) -> None: ...


def checks_for(run: Run) -> Sequence[type[Check[Any]]]:
    return cast(CheckedFormat, run.foreign).checks if run.foreign else checks.CHECKS


def token_reader(run: Run) -> TokenReader:
    """It stores a step's time and its tokens."""
    own = cast(CheckedFormat, run.foreign).store_tokens if run.foreign else store_tokens

    def read(store: ResultStore, group: StepGroup[Any]) -> None:
        store.clock.add(next(iter(group.records)), group.step, group.first_rank.time)
        own(store.requests, group)

    return read
