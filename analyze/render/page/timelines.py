"""Each request's tokens, under bars for the sampler's gap."""

import math
from collections.abc import Sequence
from itertools import islice

from ...findings import Finding
from ...phrases import count, shortened
from ...scratch import Timeline, Token
from .content import Page
from .markup import Content, Markup, fitted, tag

MOST_REQUESTS = 12
_MOST_TOKENS = 160
_PROMPT_TOKENS = 400  # at each end
_FULL_BAR = 10.0  # logits
_NEAR_TIE = 0.25
_CAPTION = (
    "The bar is the gap between the two best logits, and is full at 10. A short, striped one is a near tie. "
    "A box marks the token of a row that a fault names."
)


def draw_timelines(page: Page, findings: Sequence[Finding]) -> Markup | None:
    timelines = iter(page.timelines)
    drawn = [_timeline(page, timeline, findings) for timeline in islice(timelines, MOST_REQUESTS)]
    if not drawn:
        return None
    hidden = sum(1 for _ in timelines) if page.requests is None else page.requests - len(drawn)
    rest = tag("p", f"{count(hidden, 'more request')} not drawn.", css="quiet") if hidden > 0 else None
    return tag("section", tag("h2", "Tokens"), tag("p", _CAPTION, css="quiet"), drawn, rest, id="tokens")


def _timeline(page: Page, timeline: Timeline, findings: Sequence[Finding]) -> Markup:
    own = [f for f in findings if f.severity == "fault" and timeline.req in (f.req, f.other_req) and f.pos is not None]
    tokens, marked = timeline.tokens, {finding.pos for finding in own}
    focus = sum((token.pos or 0) < (own[0].pos or 0) for token in tokens) if own else 0
    start = max(0, min(focus - _MOST_TOKENS // 3, len(tokens) - _MOST_TOKENS))
    shown = tokens[start : start + _MOST_TOKENS]
    items = [
        _gap_in_list(start, "before"),
        *(_token(page, token, token.pos in marked) for token in shown),
        _gap_in_list(len(tokens) - start - len(shown), "more"),
    ]
    listing = tag("ol", items, css="tokens") if tokens else tag("p", "No token yet.", css="quiet")
    return tag("article", tag("h3", shortened(timeline.req, 200)), _prompt(page, timeline.prompt), listing)


def _gap_in_list(tokens: int, side: str) -> Content:
    return tag("li", f"{tokens:,} {side}", css="quiet") if tokens else None


def _prompt(page: Page, prompt: list[int] | None) -> Content:
    if not prompt:
        return None
    ids = prompt if len(prompt) <= 2 * _PROMPT_TOKENS else prompt[:_PROMPT_TOKENS] + prompt[-_PROMPT_TOKENS:]
    text = page.decode(ids) if page.decode else " ".join(map(str, ids))
    label = tag("span", f"prompt, {count(len(prompt), 'token')}: ", css="quiet")
    return tag("p", label, tag("code", shortened(text, _PROMPT_TOKENS)), css="prompt")


def _token(page: Page, token: Token, marked: bool) -> Markup:
    text = fitted(page.decode([token.token]), 48) if page.decode else ""
    tooltip = f"step {token.step} · position {token.pos} · token {token.token}"
    bar = None
    if token.gap is not None and not math.isnan(token.gap):
        tooltip += f" · gap {token.gap:.3g}"
        height = 15 + 85 * min(max(token.gap, 0) / _FULL_BAR, 1)
        bar = tag("i", css="tie" * (token.gap < _NEAR_TIE), style=f"height:{height:.0f}%")
    return tag("li", tag("span", bar), tag("code", text or str(token.token)), css="named" * marked, title=tooltip)
