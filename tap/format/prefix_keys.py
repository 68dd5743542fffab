"""Prefix keys: for each row, a hash of everything that its result may depend on."""

from array import array
from dataclasses import replace
from functools import cached_property

import numpy as np

from .hashing import digest, finalize, mix, unfinalize
from .records import NewRequest
from .types import Hashes, Ints

_INEXACT = ("prompt:", "embeddings:")


class _History:
    """One request's tokens, and the running sums of those that it has computed."""

    def __init__(self, request: NewRequest) -> None:
        self.request = request
        self.tokens = array("q", request.tokens)
        self.sums = array("Q", [_adapter_term(request.adapter_hash or request.adapter)])
        self._compute(np.array(self.tokens[: request.cached], np.int64))

    @cached_property
    def without_tokens(self) -> NewRequest:
        return replace(self.request, tokens=[])

    def feed(self, start: int, tokens: Ints) -> Hashes | None:
        """The running sums for `tokens`, fed from position `start`, or None if the tokens before are unknown."""
        computed = len(self.sums) - 1
        if computed < start <= len(self.request.tokens):
            self._compute(np.array(self.request.tokens[computed:start], np.int64))
        if not 0 <= start < len(self.sums):
            return None
        del self.sums[start + 1 :]  # rejected drafts
        self.tokens[start : start + len(tokens)] = array("q", tokens.tobytes())
        return self._compute(tokens)

    def is_decoding_at(self, position: int) -> bool:
        return position == len(self.tokens) == len(self.sums) - 1

    def append(self, token: int, term: int) -> int:
        """`feed` for the commonest case, without numpy's cost for each call."""
        self.tokens.append(token)
        self.sums.append((self.sums[-1] + term) % 2**64)
        return self.sums[-1]

    def forget_output(self) -> None:
        del self.sums[len(self.request.tokens) + 1 :]
        del self.tokens[len(self.request.tokens) :]

    def _compute(self, tokens: Ints) -> Hashes:
        start = len(self.sums) - 1
        terms = mix(tokens, np.arange(start, start + len(tokens)))
        for media in self.request.media:
            if start <= media.pos < start + len(tokens):
                name = np.array([digest(media.id.encode())], np.uint64)
                terms[media.pos - start :][:1] += mix(name, np.array([media.pos]))
        sums = np.cumsum(terms) + np.uint64(self.sums[-1])
        self.sums.frombytes(sums.tobytes())
        return sums


class PrefixKeys:
    """The live requests. Keys follow the tokens that the device was fed."""

    def __init__(self) -> None:
        self._live: dict[str, _History] = {}
        # Requests whose keys depend on more than their rows may, so that a correct prefix hit can have another key.
        self.inexact: set[str] = set()

    def replace_adapter(self, adapter_id: int, adapter_hash: str) -> None:
        """A request whose adapter changes under it is like no other from then on."""
        for req, history in list(self._live.items()):
            if history.request.adapter_id == adapter_id and history.request.adapter_hash != adapter_hash:
                history.sums = array("Q", [(each + digest(req.encode())) % 2**64 for each in history.sums])
                self.inexact.add(req)

    def update(self, finished: list[str], admitted: list[NewRequest]) -> None:
        for req in finished:
            self._live.pop(req, None)
            self.inexact.discard(req)
        self._live.update((request.req, _History(request)) for request in admitted)
        self.inexact.update(a.req for a in admitted if any(media.id.startswith(_INEXACT) for media in a.media))

    def miss_steps(self) -> None:
        """After a lost step, what a request generated is no longer known. Its prompt still is."""
        for history in self._live.values():
            history.forget_output()

    def feed(self, reqs: list[str], counts: Ints, starts: Ints, tokens: Ints) -> Hashes:
        """The key of each token of a batch, or 0 where it is unknown."""
        ends = counts.cumsum()
        terms = mix(tokens, (starts - ends + counts).repeat(counts) + np.arange(len(tokens)))[ends - 1].tolist()
        sums, decoded = np.zeros(len(tokens), np.uint64), {}
        spans = zip(
            reqs, counts.tolist(), starts.tolist(), ends.tolist(), tokens[ends - 1].tolist(), terms, strict=True
        )
        for req, count, start, end, last, term in spans:
            if (history := self._live.get(req)) is None:
                continue
            if count == 1 and history.is_decoding_at(start):
                decoded[end - 1] = history.append(last, term)
            elif (known := history.feed(start, tokens[end - count : end])) is not None:
                sums[end - count : end] = known
        sums[list(decoded)] = np.array(list(decoded.values()), np.uint64)
        return finalize(sums)  # which maps 0 to 0

    def exact_keys(self, req: str, count: int) -> Hashes:
        """The keys of a request's first positions, or 0 where another key would prove nothing."""
        sums = np.zeros(count, np.uint64)
        if req in self._live and req not in self.inexact:
            known = self._live[req].sums[1 : count + 1]
            sums[: len(known)] = known
        return finalize(sums)

    def is_greedy(self, req: str) -> bool:
        return req in self._live and self._live[req].request.greedy

    def snapshot(self, reqs: list[str] | None) -> list[NewRequest]:
        """Those requests as if they were admitted now. With None it is every live one, without its tokens."""
        if reqs is None:
            return [history.without_tokens for history in self._live.values()]
        live = [self._live[req] for req in reqs if req in self._live]
        return [replace(h.request, tokens=h.tokens.tolist(), cached=len(h.sums) - 1) for h in live]


def plain_keys(tokens: Ints) -> Hashes:
    """The key of each position of a request that has no adapter and no media."""
    return finalize(np.cumsum(mix(tokens, np.arange(len(tokens)))))


def with_adapter(keys: Hashes, request: NewRequest, identity: str | None) -> Hashes:
    """The keys that a request's rows would have under another adapter, or on the base model."""
    change = (_adapter_term(identity) - _adapter_term(request.adapter_hash or request.adapter)) % 2**64
    return np.where(keys == 0, keys, finalize(unfinalize(keys) + np.uint64(change)))


def _adapter_term(identity: str | None) -> int:
    return digest(identity.encode()) if identity else 0
