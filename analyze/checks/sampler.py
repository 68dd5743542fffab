"""Each sampled token is one that its request's settings allow, and the logprob returned for it is the model's."""

from typing import Any

import numpy as np

from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count, ranks_named
from tapreport.tap.checks.step import sampler_events
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import UNCHECKED, Samples, Step

from .base import Check, Context, Reported, batches, finding_of

_FORBIDDEN = "a token was sampled that its settings forbid"
_MISPROCESSED = "the sampler did not apply the request's settings"
# By reason: the title, and what follows the request's id.
_WORDS = {
    "masked": (_FORBIDDEN, "got token {sampled}, which its masks rule out."),
    "top_k": (_FORBIDDEN, "got token {sampled}, of rank {found:.0f} or worse, with top_k {setting:.0f}."),
    "top_p": (
        _FORBIDDEN,
        "got token {sampled}, below a probability mass of {found:.3g} or more, with top_p {setting:g}.",
    ),
    "min_p": (
        _FORBIDDEN,
        "got token {sampled}, at most {found:.2g} times as likely as the best, with min_p {setting:g}.",
    ),
    "moved_argmax": (_MISPROCESSED, "has token {argmax} as its best, and the sampler's processing made that {found}."),
    "processing": (
        _MISPROCESSED,
        "has a processed logit of {found:.5g} for token {token}. Its own temperature, penalties and masks give "
        "{expected:.5g}.",
    ),
}


class SamplerCheck(Check[Step]):
    def __init__(self, context: Context[Step]) -> None:
        super().__init__(context)
        self._reported = Reported()
        self._sampled = self._returned = self._logprobs = 0

    def on_step(self, group: StepGroup[Step]) -> None:
        self._reported.update(group)
        found: dict[tuple[str, str, int], tuple[Event, dict[int, None]]] = {}
        counted = False
        for step, ranks in batches(group):
            if step.samples is None:
                continue
            if not counted:
                self._count(step, step.samples)
                counted = True
            for event in sampler_events(step):
                if self.context.selects(event.req):
                    found.setdefault((event.kind, event.req, event.pos), (event, {}))[1].update(dict.fromkeys(ranks))
        for event, on_ranks in found.values():
            # A wrong setting shows in every step, and each wrong token is news.
            finding = _explain(event, list(on_ranks))
            if (event.kind == "sampler" and finding.title != _MISPROCESSED) or self._reported.is_new(
                event.req, event.kind
            ):
                self.report(finding)

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'token')} against the request's own settings"
        otherwise = (
            "no token was sampled by known rules from finite logits" if self._sampled else "no token was sampled"
        )
        found = [Coverage.of("sampler", self.rows, detail, otherwise)]
        if self.rows and (left := self._sampled - self.rows):
            why = "a custom sampler, logits that are not finite, or a tap without logprobs"
            found.append(Coverage("sampled tokens", False, left, reason=f"{count(left, 'token')}: {why}"))
        if self._logprobs:
            detail = f"{count(self._logprobs, 'returned logprob')} of sampled tokens against the model's"
            found.append(Coverage("logprobs", True, self._logprobs, detail=detail))
        if left := self._returned - self._logprobs:
            why = f"{count(left, 'processed logprob')} behind a grammar or other processing that is not recomputed"
            found.append(Coverage("returned logprobs", False, left, reason=why))
        return found

    def _count(self, step: Step, samples: Samples) -> None:
        wanted = self.context.wanted(step)[step.token_to_req[samples.row]]
        judged = samples.greedy & ~np.isnan(samples.logit_gap_to_best)
        if samples.allowed is not None:
            judged |= samples.allowed != UNCHECKED
        self._sampled += int(np.count_nonzero(wanted))
        self.rows += int(np.count_nonzero(wanted & judged))
        if samples.returned is not None and samples.returned_checked is not None:
            self._returned += int(np.count_nonzero(wanted & (samples.returned_checked | ~np.isnan(samples.returned))))
            self._logprobs += int(np.count_nonzero(wanted & samples.returned_checked))


def _explain(event: Event, ranks: list[int]) -> Finding:
    try:
        title, message = _words(event, {name: _figure(value) for name, value in event.detail.items()}, ranks)
    except (KeyError, TypeError, ValueError):  # from a later release
        title, message = "the sampler went wrong", f"For {event.req} the recorder saw {event.detail}."
    return finding_of(event, title, message, rank=ranks[0], ranks=ranks, last_good="logits", evidence=event.detail)


def _figure(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    return np.nan if value is None else value


def _words(event: Event, facts: dict[str, Any], ranks: list[int]) -> tuple[str, str]:
    if event.kind == "logprob_mismatch":
        low, high = facts["expected"]
        expected = f"{low:.4f}" if high - low < 1e-3 else f"between {low:.4f} and {high:.4f}"
        message = (
            f"For token {facts['sampled']} of {event.req} the worker returned {facts['returned']:.4f}. With "
            f"logprobs_mode {facts['mode']} and temperature {facts['temperature']:g}, the model's is {expected}."
        )
        raw = facts["mode"] != "raw_logprobs" and abs(facts["returned"] - facts["raw"]) < 1e-3
        return "a returned logprob is not the model's", message + " What it returned is the raw logprob." * raw
    if facts.get("reason", "argmax") != "argmax":
        title, rest = _WORDS[facts["reason"]]
        return title, f"{event.req} {rest.format_map(facts)}"
    margin = (
        "which was masked out" if facts["behind"] > 1e38 else f"whose logit is at least {facts['behind']:.3g} lower"
    )
    got = f"on {ranks_named(ranks)} it got {facts['sampled']}, {margin}"
    return "a greedy request did not get its argmax", f"{event.req} should have got token {facts['argmax']}, but {got}."
