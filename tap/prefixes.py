"""Prefix keys: for each row, a hash of everything that its result may depend on."""

from array import array
from dataclasses import replace

import numpy as np

from .mixing import Hashes, digest, finalise, mix
from .record import Admission, Ints


class _History:
    """One request's tokens, and the running sums of those that it has computed."""

    def __init__(self, admission: Admission) -> None:
        self.admission = admission
        self.tokens = array("q", admission.tokens)
        self.sums = array("Q", [digest(admission.adapter.encode()) if admission.adapter else 0])
        self._compute(np.array(self.tokens[: admission.cached], np.int64))

    def feed(self, start: int, tokens: Ints) -> Hashes | None:
        """The running sums for `tokens`, fed from position `start`, or None if the tokens before are unknown."""
        computed = len(self.sums) - 1
        if computed < start <= len(self.admission.tokens):
            self._compute(np.array(self.admission.tokens[computed:start], np.int64))
        if not 0 <= start < len(self.sums):
            return None
        del self.sums[start + 1 :]  # rejected drafts
        self.tokens[start : start + len(tokens)] = array("q", tokens.tobytes())
        return self._compute(tokens)

    def forget_output(self) -> None:
        del self.sums[len(self.admission.tokens) + 1 :]
        del self.tokens[len(self.admission.tokens) :]

    def _compute(self, tokens: Ints) -> Hashes:
        start = len(self.sums) - 1
        terms = mix(tokens, np.arange(start, start + len(tokens)))
        for media in self.admission.media:
            if start <= media.pos < start + len(tokens):
                name = np.array([digest(media.id.encode())], np.uint64)
                terms[media.pos - start :][:1] += mix(name, np.array([media.pos]))
        sums = np.cumsum(terms) + np.uint64(self.sums[-1])
        self.sums.frombytes(sums.tobytes())
        return sums


class Prefixes:
    """The live requests. Keys follow the tokens that the device was fed."""

    def __init__(self) -> None:
        self._live: dict[str, _History] = {}

    def update(self, finished: list[str], admitted: list[Admission]) -> None:
        for req in finished:
            self._live.pop(req, None)
        self._live.update((admission.req, _History(admission)) for admission in admitted)

    def miss_steps(self) -> None:
        """After a lost step, what a request generated is no longer known. Its prompt still is."""
        for history in self._live.values():
            history.forget_output()

    def feed(self, reqs: list[str], counts: Ints, starts: Ints, tokens: Ints) -> Hashes:
        """The key of each token of a batch, or 0 where it is unknown."""
        sums, end = np.zeros(len(tokens), np.uint64), 0
        for req, count, start in zip(reqs, counts.tolist(), starts.tolist(), strict=True):
            end += count
            history = self._live.get(req)
            if history and (known := history.feed(start, tokens[end - count : end])) is not None:
                sums[end - count : end] = known
        return finalise(sums)  # which maps 0 to 0

    def is_greedy(self, req: str) -> bool:
        return req in self._live and self._live[req].admission.greedy

    def snapshot(self) -> list[Admission]:
        """Each live request as if it were admitted now, for a segment's header."""
        return [replace(h.admission, tokens=h.tokens.tolist(), cached=len(h.sums) - 1) for h in self._live.values()]
