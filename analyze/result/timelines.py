"""The tokens that each request got."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

Decode = Callable[[Sequence[int]], str]  # token ids to text


@dataclass(frozen=True)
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


class TokenSource(Protocol):
    def requests(self, containing: str) -> Iterator[str]: ...

    def timeline(self, req: str) -> Timeline: ...


@dataclass(frozen=True)
class Timelines:
    """Each is loaded only when it is drawn."""

    source: TokenSource
    containing: str = ""  # `--req`
    decode: Decode | None = None

    def requests(self) -> Iterator[str]:
        return self.source.requests(self.containing)

    def of(self, req: str) -> Timeline:
        return self.source.timeline(req)
