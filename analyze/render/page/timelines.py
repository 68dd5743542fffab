"""Each request's tokens, under bars for the sampler's gap."""

import math
from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

from tapreport.analyze.render.request_facts import fact_lines
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import shortened
from tapreport.analyze.result.timelines import Decode, Lead, Timeline, Timelines, Token

from .text import fitted

_MOST_REQUESTS = 12
_MOST_TOKENS = 160
_PROMPT_TOKENS = 400  # at each end
_FULL_BAR = 10.0  # logits
_NEAR_TIE = 0.25


class TokenView(NamedTuple):
    text: str
    title: str
    named: bool  # by a fault
    height: int | None  # of its bar, in percent
    tie: bool


class TimelineView(NamedTuple):
    req: str
    prompt_tokens: int
    prompt: str
    before: int  # the tokens that are left out at each end
    after: int
    tokens: list[TokenView]
    facts: Sequence[tuple[str, str]] = ()


def timeline_views(
    timelines: Timelines, findings: Sequence[Finding], leads: Sequence[Lead]
) -> tuple[list[TimelineView], int]:
    """The first few, starting with those that the findings and the leads name, and how many that leaves out."""
    named = dict.fromkeys(req for finding in findings for req in (finding.req, finding.other_req) if req)
    named.update(dict.fromkeys(lead.req for lead in leads))
    # In a diff, the other request is of the other run.
    known = (req for req in named if req in timelines.source)
    reqs = list(dict.fromkeys(chain(known, islice(timelines.requests(), _MOST_REQUESTS))))[:_MOST_REQUESTS]
    views = [_timeline(timelines.of(req), timelines.decode, findings) for req in reqs]
    views = [view._replace(facts=fact_lines(timelines, req)) for view, req in zip(views, reqs, strict=True)]
    return views, sum(req not in reqs for req in timelines.requests())


def _timeline(timeline: Timeline, decode: Decode | None, findings: Sequence[Finding]) -> TimelineView:
    own = [f for f in findings if f.severity == "fault" and timeline.req in (f.req, f.other_req) and f.pos is not None]
    tokens, named = timeline.tokens, {finding.pos for finding in own}
    focus = sum((token.pos or 0) < (own[0].pos or 0) for token in tokens) if own else 0
    start = max(0, min(focus - _MOST_TOKENS // 3, len(tokens) - _MOST_TOKENS))
    shown = [_token(token, decode, token.pos in named) for token in tokens[start : start + _MOST_TOKENS]]
    prompt = timeline.prompt or []
    ids = prompt if len(prompt) <= 2 * _PROMPT_TOKENS else prompt[:_PROMPT_TOKENS] + prompt[-_PROMPT_TOKENS:]
    text = shortened(decode(ids) if decode else " ".join(map(str, ids)), _PROMPT_TOKENS)
    return TimelineView(shortened(timeline.req, 200), len(prompt), text, start, len(tokens) - start - len(shown), shown)


def _token(token: Token, decode: Decode | None, named: bool) -> TokenView:
    text = (fitted(decode([token.token]), 48) if decode else "") or str(token.token)
    title = f"step {token.step} · position {token.pos} · token {token.token}"
    if token.gap is None or math.isnan(token.gap):
        return TokenView(text, title, named, None, False)
    height = round(15 + 85 * min(max(token.gap, 0) / _FULL_BAR, 1))
    return TokenView(text, f"{title} · gap {token.gap:.3g}", named, height, token.gap < _NEAR_TIE)
