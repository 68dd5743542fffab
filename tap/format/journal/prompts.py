"""Stores a prompt as the start of an earlier one in its segment, and the tokens that follow that."""

from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.hashing import mix
from tapreport.tap.format.types import Ints

from .columns import MOST_ENTRIES, pack_ints, unpack_ints

WINDOW = 1 << 24  # how many tokens of the latest prompts can be referred to
UNKNOWN = -1  # a token that a damaged line held
_STRIDE = 64  # a shared start is a multiple of this

Prompt = tuple[int, int, int, str]  # its number, the earlier prompt's, how many tokens they share, and the rest


class PromptEncoder:
    def __init__(self) -> None:
        self._latest: dict[int, int] = {}  # by the hash of a prefix: the last prompt that starts with it
        self._window: OrderedDict[int, tuple[int, list[int]]] = OrderedDict()  # each prompt's length and hashes
        self._tokens = self._number = 0

    def encode(self, tokens: Ints) -> Prompt:
        hashes = mix(tokens, np.arange(len(tokens))).cumsum()[_STRIDE - 1 :: _STRIDE].tolist()
        shared = next((at for at, each in enumerate(hashes) if each not in self._latest), len(hashes))
        source = self._latest[hashes[shared - 1]] if shared else 0
        self._number += 1
        self._latest.update(dict.fromkeys(hashes, self._number))
        self._window[self._number] = len(tokens), hashes
        self._tokens += len(tokens) + _STRIDE
        while self._tokens > WINDOW:
            number, (length, old) = self._window.popitem(last=False)
            self._tokens -= length + _STRIDE
            for each in old:
                if self._latest.get(each) == number:
                    del self._latest[each]
        return self._number, source, shared * _STRIDE, pack_ints(tokens[shared * _STRIDE :])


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
