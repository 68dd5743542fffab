"""The text report's section on the tokens that each request got."""

import json
from itertools import chain, islice

from ..findings import Finding
from ..phrases import count, shortened
from ..report import Report
from ..scratch import Timeline, Token
from .room import SCREEN_COLUMNS, Room
from .terminal import Terminal

_LONGEST_ID = 48
_MOST_TOKENS = 12
_TEXT_TOKENS = 200  # decoded at each end of a text that is cut


class TokenSection:
    """The requests that the first fault names come first, with the tokens around its step."""

    def __init__(self, report: Report, root: Finding | None) -> None:
        self._report, self._focus = report, root.step if root else None
        self._involved = list(dict.fromkeys(req for req in (root.other_req, root.req) if req)) if root else []
        self._timelines: dict[str, Timeline] = {}

    def write(self, out: Terminal, room: Room | None) -> None:
        """With no `room`, it writes everything."""
        out.heading("tokens  (step:position>token)")
        scratch, shown = self._report.scratch, 0
        rest = (req for req in scratch.requests(self._report.query.req) if req not in self._involved)
        for req in islice(chain(self._involved, rest), room.requests if room else None):
            shown += 1
            if room is None:
                self._whole(out, scratch.timeline(req))
            else:
                if req not in self._timelines:
                    self._timelines[req] = scratch.timeline(req)
                self._abridged(out, self._timelines[req], shown <= room.decoded)
        if hidden := sum(1 for _ in rest):
            out.line(f"  {count(hidden, 'more request')}: choose with --req")
        if not shown:
            out.line("  none")

    def _whole(self, out: Terminal, timeline: Timeline) -> None:
        out.line("  ", (timeline.req, "bold"), "  ", _cells(timeline.tokens, 0, len(timeline.tokens)))
        for label, ids in _texts(timeline):
            if decode := self._report.decode:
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
            if decode := self._report.decode:
                text = decode(ids if len(ids) <= 2 * _TEXT_TOKENS else ids[:_TEXT_TOKENS] + ids[-_TEXT_TOKENS:])
                out.line(f"    {label}: ", shortened(json.dumps(text, ensure_ascii=False), SCREEN_COLUMNS - 12))


def _texts(timeline: Timeline) -> list[tuple[str, list[int]]]:
    parts = ("prompt", timeline.prompt), ("output", [token.token for token in timeline.tokens])
    return [(label, ids) for label, ids in parts if ids]


def _cells(tokens: list[Token], start: int, end: int) -> str:
    cells = [f"{token.step}:{token.pos}>{token.token}" for token in tokens[start:end]]
    return " ".join(["…"] * bool(start) + cells + ["…"] * (end < len(tokens))) or "no token yet"
