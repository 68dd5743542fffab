"""The tokens that each request got, and what else is shown of a request."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Decode = Callable[[Sequence[int]], str]  # token ids to text


@dataclass
class Token:
    """The token that a request's row at `pos` produced."""

    step: int
    pos: int | None
    token: int
    gap: float | None
    logprob: float | None = None  # the model's
    returned: float | None = None  # as the worker returned it, if the request asked


@dataclass(frozen=True)
class Timeline:
    req: str
    prompt: list[int] | None
    tokens: list[Token]


@dataclass(frozen=True)
class Neighbour:
    req: str
    steps: int  # in which the two shared a batch


@dataclass(frozen=True)
class RequestFacts:
    """The three after `time` are None if the step that admitted it was not read."""

    time: float | None  # of its first step that was read
    settings: dict[str, Any] | None
    adapter: str | None
    cached: int | None  # tokens of its prompt that it took from the prefix cache
    neighbours: list[Neighbour] | None  # the closest first. None unless the report is about chosen requests.


@dataclass(frozen=True)
class Lead:
    """An output that is worth a look. It is no finding: a healthy engine produces these too."""

    kind: str
    req: str
    step: int
    pos: int | None
    time: float | None
    message: str
    evidence: dict[str, float]


class TokenSource(Protocol):
    def __contains__(self, req: str) -> bool: ...

    def ids(self, containing: str) -> Iterator[str]: ...

    def timeline(self, req: str) -> Timeline: ...


@dataclass(frozen=True)
class Timelines:
    """Each is loaded only when it is drawn."""

    source: TokenSource
    containing: str = ""  # `--req`
    decode: Decode | None = None
    among: Collection[str] | None = None  # those that a search found
    facts: Callable[[str], RequestFacts] | None = None

    @property
    def is_chosen(self) -> bool:
        return bool(self.containing) or self.among is not None

    def requests(self) -> Iterator[str]:
        return self.source.ids(self.containing) if self.among is None else iter(self.among)

    def of(self, req: str) -> Timeline:
        return self.source.timeline(req)
