"""The requests whose prompt the other run was never given, and where it first differs from the nearest one there."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed, shared_length

from .recording import Recording

_MOST_NAMED = 3


@dataclass(frozen=True)
class Unpartnered:
    req: str
    pos: int  # at which its prompt first differs from the nearest, or that one ends
    nearest: str | None


@dataclass(frozen=True)
class Prompts:
    """One run's distinct prompts."""

    label: str
    total: int
    alone: list[Unpartnered]

    @classmethod
    def of(cls, recording: Recording, other: Recording) -> "Prompts":
        """A prompt has a partner if a request of the other run began with it, in its prompt or its output."""
        theirs = sorted(_sequence(other, req) for req in other.store.requests(""))
        prompts: dict[tuple[int, ...], str] = {}
        for req in recording.reqs:
            if recording.source.req in req and (prompt := recording.store.timeline(req).prompt):
                prompts.setdefault(tuple(prompt), req)
        alone = []
        for tokens, req in prompts.items():
            at = bisect_left(theirs, (tokens, ""))
            near = [(shared_length(tokens, own), name) for own, name in theirs[max(at - 1, 0) : at + 1]]
            pos, nearest = max(near, default=(0, None))
            if pos < len(tokens):
                alone.append(Unpartnered(req, pos, nearest))
        return cls(recording.label, len(prompts), alone)

    @property
    def summary(self) -> str:
        return f"{len(self.alone):,} of {self.label}'s {count(self.total, 'prompt')}"

    def note(self, decides: bool) -> Finding:
        first, places = (
            self.alone[0],
            [f"{e.req} leaves {e.nearest} at position {e.pos}" for e in self.alone if e.nearest],
        )
        message = f"{self.summary} {'has' if len(self.alone) == 1 else 'have'} no partner, and only rows up to where "
        message += (
            f"the prompts first differ are compared: {listed(places, _MOST_NAMED + 1) or 'the other run has none'}."
        )
        where: dict[str, Any] = {
            "req": first.req,
            "pos": first.pos,
            "evidence": {"requests": self.alone},
            "missing_evidence": decides,
        }
        return Finding("no_partner", "note", f"prompts of {self.label} have no partner", message, **where)


def _sequence(recording: Recording, req: str) -> tuple[tuple[int, ...], str]:
    timeline = recording.store.timeline(req)
    prompt = timeline.prompt or []
    output = {token.pos: token.token for token in timeline.tokens if (token.pos or 0) >= len(prompt) - 1}
    return (*prompt, *output.values()) if prompt else (), req
