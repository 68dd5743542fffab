"""The text report's section on the tokens that each request got."""

import json
from functools import cached_property
from itertools import chain, islice

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, shortened
from tapreport.analyze.result.timelines import Timeline, Timelines, Token
from tapreport.analyze.result.verbosity import Verbosity

from .request_facts import fact_lines
from .terminal import SCREEN_COLUMNS, Terminal

_LONGEST_ID = 48
_MOST_TOKENS = 12
_TEXT_TOKENS = 200  # decoded at each end of a text that is cut


class TokenSection:
    """The requests that the first fault names come first, with the tokens around its step."""

    def __init__(self, timelines: Timelines, root: Finding | None) -> None:
        self._source, self._focus = timelines, root.step if root else None
        self._involved = list(dict.fromkeys(req for req in (root.other_req, root.req) if req)) if root else []
        self._timelines: dict[str, Timeline] = {}

    @cached_property
    def _total(self) -> int:
        return len(self._involved) + sum(req not in self._involved for req in self._source.requests())

    def write(self, out: Terminal, verbosity: Verbosity) -> None:
        out.heading("tokens  (step:position>token)")
        shown = 0
        rest = (req for req in self._source.requests() if req not in self._involved)
        for req in islice(chain(self._involved, rest), verbosity.requests):
            shown += 1
            if not verbosity.cuts_lines:
                self._whole(out, self._source.of(req))
            else:
                if req not in self._timelines:
                    self._timelines[req] = self._source.of(req)
                self._abridged(out, self._timelines[req], shown <= verbosity.decoded)
        if hidden := self._total - shown:
            out.line(f"  {count(hidden, 'more request')}: choose with --req")
        if not shown:
            out.line("  none")

    def _whole(self, out: Terminal, timeline: Timeline) -> None:
        out.line("  ", (timeline.req, "bold"), "  ", _cells(timeline.tokens, 0, len(timeline.tokens)))
        for label, text in fact_lines(self._source, timeline.req):
            out.line(f"    {label}: ", text)
        for label, ids in _texts(timeline):
            if decode := self._source.decode:
                out.line(f"    {label}: ", json.dumps(decode(ids), ensure_ascii=False))

    def _abridged(self, out: Terminal, timeline: Timeline, as_text: bool) -> None:
        name, tokens = shortened(timeline.req, _LONGEST_ID), timeline.tokens
        at = sum(token.step < self._focus for token in tokens) if self._focus else 0
        for size in range(_MOST_TOKENS, 0, -1):
            start = max(0, min(at - size // 3, len(tokens) - size))
            if len(name) + len(cells := _cells(tokens, start, start + size)) + 4 <= SCREEN_COLUMNS:
                break
        out.line("  ", (name, "bold"), "  ", cells)
        for label, ids in _texts(timeline) if as_text else ():
            if decode := self._source.decode:
                text = decode(ids if len(ids) <= 2 * _TEXT_TOKENS else ids[:_TEXT_TOKENS] + ids[-_TEXT_TOKENS:])
                out.line(f"    {label}: ", shortened(json.dumps(text, ensure_ascii=False), SCREEN_COLUMNS - 12))


def _texts(timeline: Timeline) -> list[tuple[str, list[int]]]:
    parts = ("prompt", timeline.prompt), ("output", [token.token for token in timeline.tokens])
    return [(label, ids) for label, ids in parts if ids]


def _cells(tokens: list[Token], start: int, end: int) -> str:
    cells = [f"{token.step}:{token.pos}>{token.token}" for token in tokens[start:end]]
    return " ".join(["…"] * bool(start) + cells + ["…"] * (end < len(tokens))) or "no token yet"
