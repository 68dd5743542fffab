"""Stores a prompt as the start of an earlier one in its segment, and the tokens that follow that."""

from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.hashing import mix
from tapreport.tap.format.types import Hashes, Ints

from .columns import MOST_ENTRIES, pack_ints, unpack_ints

WINDOW = 1 << 24  # how many tokens of the latest prompts can be referred to
UNKNOWN = -1  # a token that a damaged line held
_BLOCK, _STRIDE = 16, 64  # a shared start is whole blocks, and is looked up by whole strides

Prompt = tuple[int, int, int, str]  # its number, the earlier prompt's, how many tokens they share, and the rest


class PromptEncoder:
    def __init__(self) -> None:
        self._latest: dict[int, int] = {}  # by the hash of a prefix of whole strides: the last prompt that has it
        self._window: OrderedDict[int, tuple[int, Hashes]] = OrderedDict()  # each prompt's length and blocks' hashes
        self._tokens = self._number = 0

    def encode(self, tokens: Ints) -> Prompt:
        hashes = mix(tokens, np.arange(len(tokens))).cumsum()[_BLOCK - 1 :: _BLOCK].copy()
        keys = _keys(hashes)
        source, shared = next((self._latest[key] for key in reversed(keys) if key in self._latest), 0), 0
        if source:
            theirs = self._window[source][1][: len(hashes)]
            shared = _BLOCK * int(np.count_nonzero(theirs == hashes[: len(theirs)]))
        self._number += 1
        self._latest.update(dict.fromkeys(keys, self._number))
        self._window[self._number] = len(tokens), hashes
        self._tokens += len(tokens) + _STRIDE
        while self._tokens > WINDOW:
            number, (length, old) = self._window.popitem(last=False)
            self._tokens -= length + _STRIDE
            for key in _keys(old):
                if self._latest.get(key) == number:
                    del self._latest[key]
        return self._number, source, shared, pack_ints(tokens[shared:])


def _keys(hashes: Hashes) -> list[int]:
    """The first block's too, for prompts that share less than a stride."""
    return [*hashes[:1].tolist(), *hashes[_STRIDE // _BLOCK - 1 :: _STRIDE // _BLOCK].tolist()]


class PromptDecoder:
    def __init__(self) -> None:
        self._window: OrderedDict[int, NDArray[Any]] = OrderedDict()
        self._tokens = 0

    def decode(self, prompt: Prompt) -> NDArray[Any]:
        number, source, shared, rest = prompt
        if not 0 <= shared <= MOST_ENTRIES:
            raise ValueError("a prompt shares an impossible number of tokens")
        if number == 1:  # the encoder has started again
            self._window.clear()
            self._tokens = 0
        start = self._window.get(source, np.zeros(0, np.int32))[:shared]
        parts = start, np.full(shared - len(start), UNKNOWN), unpack_ints(rest)
        tokens: NDArray[Any] = np.concatenate(parts).astype(np.int32)
        self._window[number] = tokens
        self._tokens += len(tokens) + _STRIDE
        while self._tokens > WINDOW and self._window:
            self._tokens -= len(self._window.popitem(last=False)[1]) + _STRIDE
        return tokens
