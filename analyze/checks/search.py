"""Finds requests by their text, in a pass of its own: which ones match is known only once they have ended."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np

from tapreport.analyze.reader.replica import Replica
from tapreport.analyze.reader.timelines import store_cut_off
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.request_store import RequestStore, final_tokens
from tapreport.analyze.result.store import ResultStore
from tapreport.analyze.result.timelines import Decode
from tapreport.tap.format.records import Step
from tapreport.tap.format.step_range import StepRange
from tapreport.tap.format.types import Ints

from .formats import TokenReader

MOST_MATCHES = 10_000
_PIECE = 512  # tokens of a prompt that are decoded together, so that a shared prefix is decoded once
_MARGIN = 16  # tokens: the first and last few of a piece may spell something else than they do in the whole


def store_whole_requests(store: ResultStore, replica: Replica, steps: StepRange, store_tokens: TokenReader) -> None:
    """Those that ran in `steps`, from their admission to their end, and some others."""
    running: set[str] = set()
    for group in replica.groups(_earliest_admission(replica, steps), partial(store_cut_off, store.requests)):
        step = group.first_rank
        if steps.last is not None and isinstance(step, Step):
            running.difference_update(step.finished)
            running.update(step.reqs if group.step <= steps.last else ())
        if steps.last is not None and group.step > steps.last and not running:
            return
        store_tokens(store, group)


def _earliest_admission(replica: Replica, steps: StepRange) -> int | None:
    """A request computes a token in each step that it is in, and a pipeline takes its batches in turn."""
    if steps.first is None:
        return None
    groups = zip(range(replica.stages + 1), replica.groups(steps.first), strict=False)
    own = [group.first_rank for _, group in groups if isinstance(group.first_rank, Step)]
    longest = max((int(step.device_computed.max(initial=0)) for step in own), default=steps.first)
    return max(steps.first - (longest + 1) * replica.stages, 1)


def ran_in(store: RequestStore, containing: str, steps: dict[int, StepRange]) -> Iterator[str]:
    """`steps` are by rank."""
    for each in store.all(containing):
        if steps[each.rank].overlaps(*store.steps_of(each)):
            yield each.req


def at_most(matches: Iterator[str]) -> dict[str, None]:
    found = dict.fromkeys(req for _, req in zip(range(MOST_MATCHES + 1), matches, strict=False))
    if len(found) > MOST_MATCHES:
        message = f"over {MOST_MATCHES:,} requests match: give more of the text or the id, or a shorter stretch of time"
        raise InputError(message, redacted=message)
    return found


class TextMatcher:
    """Runs of white space count as one space, and case matters."""

    def __init__(self, text: str, decode: Decode, decode_without_special: Decode) -> None:
        self._text, self._decode, self._decode_without_special = _folded(text), decode, decode_without_special
        if not text[0].isspace():
            self._text = self._text.lstrip()
        if not text[-1].isspace():
            self._text = self._text.rstrip()
        self._reach = 2 * len(text.encode(errors="replace")) + _MARGIN  # the most tokens that the text can take
        self._is_in_piece = lru_cache(4096)(self._search_piece)

    def is_in(self, store: RequestStore, req: str) -> bool:
        prompt, output = store.prompt(req), final_tokens(store.output(req))["token"]
        prompt = output[:0] if prompt is None else prompt
        size = max(_PIECE, self._reach)
        pieces = (prompt[start : start + size + self._reach] for start in range(0, len(prompt), size))
        if any(self._is_in_piece(piece.tobytes()) for piece in pieces):
            return True
        # A client sees the output without its special tokens.
        ending = np.concatenate([prompt[-self._reach :], output])
        return self._spells(self._decode, ending) or self._spells(self._decode_without_special, output)

    def _search_piece(self, piece: bytes) -> bool:
        return self._spells(self._decode, np.frombuffer(piece, np.int64))

    def _spells(self, decode: Decode, tokens: Ints) -> bool:
        return self._text in _folded(decode(tokens.tolist()))


def _folded(text: str) -> str:
    return f" {' '.join(unicodedata.normalize('NFC', text).split())} "
