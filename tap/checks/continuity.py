"""Each step of a request continues its last one: at the next position, and with the token that was sampled."""

from dataclasses import dataclass

import numpy as np

from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Samples, Step
from tapreport.tap.format.request_rows import RequestRows
from tapreport.tap.format.types import Ints

_UNKNOWN = np.iinfo(np.int64).min


@dataclass(frozen=True)
class _Break:
    token: int  # its place in the batch
    expected: int
    source: str  # where that comes from: "admission", "step", "chunk", "prompt", "sample" or "draft"


def _events(kind: str, step: Step, breaks: list[_Break]) -> list[Event]:
    """One for each request, at its first break."""
    events = {}
    for each in sorted(breaks, key=lambda each: -each.token):
        req, pos = step.req_of(each.token), int(step.positions[each.token])
        detail = {"fed": int(step.tokens[each.token]), "expected": each.expected, "source": each.source}
        events[req] = Event(kind, req, pos, step.step, detail=detail)
    return list(events.values())


class PositionChain:
    def __init__(self, speculative: bool) -> None:
        self._speculative = speculative
        self._next = RequestRows(np.array(_UNKNOWN))
        self.judged: list[int] = []  # for each request of the last step, the rows whose position was known

    def advance(self, step: Step, samples: Samples | None, follows: bool) -> list[Event]:
        """`follows` says that the step before this one was the last that the chain saw."""
        self._next.forget(step.finished)
        if not follows:  # even an admission may be left over from a step that was lost
            self._next.clear()
        for request in step.admitted if follows else ():  # a preempted one comes again, where its cached blocks end
            place = self._next.place(request.req)
            self._next.rows[place] = request.cached
        places, firsts = self._next.places(step.reqs), step.positions[step.query_start_loc]
        breaks = self._between_steps(step, firsts, self._next.rows[places]) + self._within_step(step)
        self._next.rows[places] = firsts + step.counts
        if self._speculative and samples is None:
            self._next.clear()
        elif self._speculative and samples is not None:  # rejected drafts give their positions back
            self._next.rows[places[step.token_to_req[samples.row]]] = step.positions[samples.row] + 1
        return _events("position_break", step, breaks)

    def _between_steps(self, step: Step, firsts: Ints, wanted: Ints) -> list[_Break]:
        self.judged = (step.counts - (unknown := wanted == _UNKNOWN)).tolist()
        wrong = ((wanted != firsts) & ~unknown).nonzero()[0].tolist()
        admitted = {request.req for request in step.admitted} if wrong else set()
        return [
            _Break(int(step.query_start_loc[i]), int(wanted[i]), "admission" if step.reqs[i] in admitted else "step")
            for i in wrong
        ]

    def _within_step(self, step: Step) -> list[_Break]:
        if len(step.tokens) == len(step.reqs):
            return []
        jumps = np.flatnonzero(
            (step.positions[1:] != step.positions[:-1] + 1) & (step.token_to_req[1:] == step.token_to_req[:-1])
        )
        return [_Break(before + 1, int(step.positions[before]) + 1, "chunk") for before in jumps.tolist()]


class TokenChain:
    def __init__(self) -> None:
        self._sampled = RequestRows(np.array(_UNKNOWN))  # not fed yet
        self._prompts: dict[str, list[int]] = {}  # not fed to the end yet
        self.judged: list[int] = []  # for each request of the last step, the rows whose token was known

    def advance(self, step: Step, samples: Samples | None, follows: bool) -> list[Event]:
        """`follows` says that the step before this one was the last that the chain saw."""
        if not follows:
            self._sampled.clear()
            self._prompts.clear()
        self._sampled.forget(changed := [*step.finished, *(request.req for request in step.admitted)])
        for req in changed:
            self._prompts.pop(req, None)
        # A model may rewrite the placeholders of media in its input buffer.
        self._prompts.update((new.req, new.tokens) for new in step.admitted if not new.media)
        places = self._sampled.places(step.reqs)
        breaks = self._against_samples(step, self._sampled.rows[places])
        self._sampled.rows[places] = _UNKNOWN
        if self._prompts:
            breaks += self._against_prompts(step)
        if samples is not None:
            owners = step.token_to_req[samples.row]
            self._sampled.rows[places[owners]] = samples.sampled  # of a request's several, the last stays
            if (owners[1:] == owners[:-1]).any():
                breaks += self._against_drafts(step, samples)
        return _events("wrong_token_fed", step, breaks)

    def _against_samples(self, step: Step, wanted: Ints) -> list[_Break]:
        self.judged = (known := wanted != _UNKNOWN).view(np.int8).tolist()
        wrong = (known & (wanted != step.tokens[step.query_start_loc])).nonzero()[0].tolist()
        return [_Break(int(step.query_start_loc[i]), int(wanted[i]), "sample") for i in wrong]

    def _against_prompts(self, step: Step) -> list[_Break]:
        breaks = []
        for request in np.flatnonzero(step.prefill).tolist():
            req = step.reqs[request]
            start = int(step.query_start_loc[request])
            done = int(step.device_computed[request])
            prompt = self._prompts.get(req, [])
            wanted = prompt[done : done + int(step.counts[request])]  # drafts may follow the prompt's last token
            fed = step.tokens[start : start + len(wanted)].tolist()
            self.judged[request] += len(wanted)
            if wanted != fed:
                nth = next(nth for nth, token in enumerate(fed) if token != wanted[nth])
                breaks.append(_Break(start + nth, wanted[nth], "prompt"))
            if done + len(wanted) >= len(prompt):
                self._prompts.pop(req, None)
        return breaks

    def _against_drafts(self, step: Step, samples: Samples) -> list[_Break]:
        """An accepted draft was fed in the step that sampled it."""
        accepted = np.flatnonzero(np.diff(step.token_to_req[samples.row]) == 0)
        rows, sampled = samples.row[accepted + 1], samples.sampled[accepted]
        for request in step.token_to_req[rows].tolist():
            self.judged[request] += 1
        return [_Break(int(rows[i]), int(sampled[i]), "draft") for i in np.flatnonzero(step.tokens[rows] != sampled)]
