"""Each step of a request continues its last one: at the next position, and with the token that was sampled."""

from dataclasses import dataclass

import numpy as np

from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Samples, Step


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
        self._next: dict[str, int] = {}
        self.judged: list[int] = []  # for each request of the last step, the rows whose position was known

    def advance(self, step: Step, samples: Samples | None, follows: bool) -> list[Event]:
        """`follows` says that the step before this one was the last that the chain saw."""
        for req in step.finished:
            self._next.pop(req, None)
        if follows:  # a preempted request is admitted again, at wherever its cached blocks end
            self._next.update((request.req, request.cached) for request in step.admitted)
        else:  # even an admission may be left over from a step that was lost
            self._next.clear()
        firsts = step.positions[step.query_start_loc]
        breaks = self._between_steps(step, firsts.tolist()) + self._within_step(step)
        self._next.update(zip(step.reqs, (firsts + step.counts).tolist(), strict=True))
        if self._speculative:
            self._rewind(step, samples)
        return _events("position_break", step, breaks)

    def _between_steps(self, step: Step, firsts: list[int]) -> list[_Break]:
        wanted = list(map(self._next.get, step.reqs))
        self.judged = [rows - (first is None) for rows, first in zip(step.counts.tolist(), wanted, strict=True)]
        if wanted == firsts:
            return []
        admitted = {request.req for request in step.admitted}
        return [
            _Break(start, expected, "admission" if req in admitted else "step")
            for req, start, first, expected in zip(
                step.reqs, step.query_start_loc.tolist(), firsts, wanted, strict=True
            )
            if expected is not None and expected != first
        ]

    def _within_step(self, step: Step) -> list[_Break]:
        if len(step.tokens) == len(step.reqs):
            return []
        jumps = np.flatnonzero((np.diff(step.positions) != 1) & (np.diff(step.token_to_req) == 0))
        return [_Break(before + 1, int(step.positions[before]) + 1, "chunk") for before in jumps.tolist()]

    def _rewind(self, step: Step, samples: Samples | None) -> None:
        """Rejected drafts give their positions back: a request goes on after the last row that it sampled from."""
        if samples is None:
            self._next.clear()
            return
        reqs = map(step.reqs.__getitem__, step.token_to_req[samples.row].tolist())
        self._next.update(zip(reqs, (step.positions[samples.row] + 1).tolist(), strict=True))


class TokenChain:
    def __init__(self) -> None:
        self._sampled: dict[str, int] = {}  # not fed yet
        self._prompts: dict[str, list[int]] = {}  # not fed to the end yet
        self.judged: list[int] = []  # for each request of the last step, the rows whose token was known

    def advance(self, step: Step, samples: Samples | None, follows: bool) -> list[Event]:
        """`follows` says that the step before this one was the last that the chain saw."""
        if not follows:
            self._sampled.clear()
            self._prompts.clear()
        for req in (*step.finished, *(request.req for request in step.admitted)):
            self._sampled.pop(req, None)
            self._prompts.pop(req, None)
        # A model may rewrite the placeholders of media in its input buffer.
        self._prompts.update((new.req, new.tokens) for new in step.admitted if not new.media)
        breaks = self._against_samples(step)
        if self._prompts:
            breaks += self._against_prompts(step)
        if samples is not None:
            owners = step.token_to_req[samples.row].tolist()
            self._sampled.update(zip(map(step.reqs.__getitem__, owners), samples.sampled.tolist(), strict=True))
            if len(owners) > len(set(owners)):
                breaks += self._against_drafts(step, samples)
        return _events("wrong_token_fed", step, breaks)

    def _against_samples(self, step: Step) -> list[_Break]:
        wanted, fed = [self._sampled.pop(req, None) for req in step.reqs], step.tokens[step.query_start_loc].tolist()
        self.judged = [int(token is not None) for token in wanted]
        if wanted == fed:
            return []
        return [
            _Break(start, expected, "sample")
            for start, token, expected in zip(step.query_start_loc.tolist(), fed, wanted, strict=True)
            if expected is not None and expected != token
        ]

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
