"""Prefix keys: for each row, a hash of everything that its result may depend on."""

from array import array
from dataclasses import replace
from functools import cached_property

import numpy as np

from .hashing import digest, finalize, mix, unfinalize
from .records import NewRequest
from .request_rows import RequestRows
from .types import Hashes, Ints

_INEXACT = ("prompt:", "embeddings:")
# A row of the table: the position of its first token, how many sums it has, the sums from the one before that token
# on, and the tokens.
_RECENT = 128
_FIRST, _KNOWN, _SUMS, _TOKENS = 0, 1, 2, 3 + _RECENT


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
        del self.sums[start + 1 :], self.tokens[max(start, len(self.request.tokens)) :]  # rejected drafts
        self.tokens[start : start + len(tokens)] = array("q", tokens.tobytes())
        return self._compute(tokens)

    def extend(self, tokens: Ints, sums: Ints) -> None:
        """With rows whose sums are known already."""
        self.tokens.frombytes(tokens.tobytes())
        self.sums.frombytes(sums.tobytes())

    @property
    def is_decoding(self) -> bool:
        """Whether it has computed all of its tokens, so that a new one adds nothing but itself to the key."""
        return len(self.tokens) == len(self.sums) - 1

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
    """The live requests. Keys follow the tokens that the device was fed.

    A decoding request's latest rows are in a table, which a step updates for all requests at once. They are moved to
    its history when its row of the table is full, or when anything else needs them.
    """

    def __init__(self) -> None:
        self._live: dict[str, _History] = {}
        self._recent = RequestRows(np.zeros(_TOKENS + _RECENT, np.int64))
        # Requests whose keys depend on more than their rows may, so that a correct prefix hit can have another key.
        self.inexact: set[str] = set()

    def replace_adapter(self, adapter_id: int, adapter_hash: str) -> None:
        """A request whose adapter changes under it is like no other from then on."""
        for req, history in self._live.items():
            if history.request.adapter_id == adapter_id and history.request.adapter_hash != adapter_hash:
                self._settled(req)
                history.sums = array("Q", [(each + digest(req.encode())) % 2**64 for each in history.sums])
                self.inexact.add(req)

    def update(self, finished: list[str], admitted: list[NewRequest]) -> None:
        for req in finished:
            self._live.pop(req, None)
            self.inexact.discard(req)
        self._recent.forget([*finished, *(request.req for request in admitted)])
        self._live.update((request.req, _History(request)) for request in admitted)
        self.inexact.update(a.req for a in admitted if any(media.id.startswith(_INEXACT) for media in a.media))

    def miss_steps(self) -> None:
        """After a lost step, what a request generated is no longer known. Its prompt still is."""
        self._recent.clear()
        for history in self._live.values():
            history.forget_output()

    def feed(self, reqs: list[str], counts: Ints, starts: Ints, tokens: Ints) -> Hashes:
        """The key of each token of a batch, or 0 where it is unknown."""
        places = self._recent.places(reqs)
        table, firsts = self._recent.rows, counts.cumsum() - counts
        at = starts - table[places, _FIRST]
        quick = (at >= 0) & (at < table[places, _KNOWN]) & (at + counts <= _RECENT)
        sums = np.zeros(len(tokens), np.uint64)
        for i in (~quick).nonzero()[0].tolist():
            own = slice(firsts[i], firsts[i] + counts[i])
            sums[own] = self._feed_one(reqs[i], int(starts[i]), tokens[own])
        if not quick.all():
            places, counts, starts, firsts, at = (each[quick] for each in (places, counts, starts, firsts, at))
        ends = counts.cumsum()
        nth = np.arange(counts.sum()) - (ends - counts).repeat(counts)
        own_tokens = tokens[rows := firsts.repeat(counts) + nth]
        running = (terms := mix(own_tokens, starts.repeat(counts) + nth)).cumsum()
        before = table[places, _SUMS + at].view(np.uint64) - (running - terms)[ends - counts]
        sums[rows] = running = running + before.repeat(counts)
        cells, flat = (places * table.shape[1] + at).repeat(counts) + nth, table.reshape(-1)
        flat[cells + _SUMS + 1], flat[cells + _TOKENS] = running.view(np.int64), own_tokens
        table[places, _KNOWN] = at + counts + 1
        return finalize(sums)  # which maps 0 to 0

    def _feed_one(self, req: str, start: int, tokens: Ints) -> Hashes | int:
        """The running sums, or 0."""
        if (history := self._settled(req)) is None or (sums := history.feed(start, tokens)) is None:
            return 0
        if history.is_decoding:
            row = self._recent.rows[self._recent.place(req)]
            row[_FIRST], row[_KNOWN], row[_SUMS] = len(history.tokens), 1, sums[-1:].view(np.int64)[0]
        return sums

    def _settled(self, req: str) -> "_History | None":
        """Its history, with all that the table had."""
        history, place = self._live.get(req), self._recent.find(req)
        if history and place is not None and (known := (row := self._recent.rows[place])[_KNOWN]):
            history.extend(row[_TOKENS:][: known - 1], row[_SUMS + 1 :][: known - 1])
            row[_KNOWN] = 0
        return history

    def exact_keys(self, req: str, count: int) -> Hashes:
        """The keys of a request's first positions, or 0 where another key would prove nothing."""
        sums = np.zeros(count, np.uint64)
        if req not in self.inexact and (history := self._settled(req)):
            known = history.sums[1 : count + 1]
            sums[: len(known)] = known
        return finalize(sums)

    def snapshot(self, reqs: list[str] | None) -> list[NewRequest]:
        """Those requests as if they were admitted now. With None it is every live one, without its tokens."""
        if reqs is None:
            return [history.without_tokens for history in self._live.values()]
        live = filter(None, map(self._settled, reqs))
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
