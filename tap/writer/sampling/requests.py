"""Each live request's sampling settings, and the tokens that its penalties and masks depend on."""

from typing import Any, NamedTuple

import numpy as np

from tapreport.tap.format.records import NewRequest, Step
from tapreport.tap.format.request_rows import RequestRows
from tapreport.tap.format.types import Flags, Floats, Ints

# A request with any other mask, such as a grammar, is judged by the logits as the engine processed them.
_KNOWN_MASKS = {"logit_bias", "allowed_token_ids", "bad_words"}
_NEUTRAL = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_IN_PROMPT, _IN_OUTPUT = 1, 2  # what a token adds to its entry in the table of counts


class SamplerSettings(NamedTuple):
    """An entry for each sampled token."""

    temperature: Floats
    top_k: Floats  # 0 is none
    top_p: Floats
    min_p: Floats
    repetition_penalty: Floats
    frequency_penalty: Floats
    presence_penalty: Floats
    standard: Flags  # whether the sampler is one whose rules are known
    recomputable: Flags  # and all that it does to these logits
    plain: Flags  # it has no mask or penalty
    wants_logprobs: Flags
    seeded: Flags
    greedy: Flags  # the sampled token must be the argmax


class _Request:
    def __init__(self, new: NewRequest) -> None:
        self.sampling: dict[str, Any] = new.sampling
        self.prompt_len, self.standard = new.prompt_len, new.standard_sampler
        self.greedy = new.greedy
        self.numbers = [
            default if new.sampling.get(name) is None else new.sampling[name] for name, default in _NEUTRAL.items()
        ]
        self.penalized = self.numbers[4:] != [1, 0, 0]
        self.masked = bool(new.sampling.get("masks") or new.sampling.get("min_tokens"))
        self.recomputable = self.standard and _KNOWN_MASKS.issuperset(new.sampling.get("masks", ()))
        self.uncounted = new.tokens if self.penalized else None
        self.output = new.tokens[new.prompt_len :] if self.masked else []

    @property
    def row(self) -> list[float]:
        plain, wants_logprobs = not (self.masked or self.penalized), self.sampling.get("logprobs") is not None
        seeded = self.sampling.get("seed") is not None
        return [*self.numbers, self.standard, self.recomputable, plain, wants_logprobs, seeded, self.greedy]

    def bias(self, ids: Ints, logits: Floats) -> float:
        """Adds the request's `logit_bias` in place, and returns the most that it adds to any other token."""
        added = dict(self.sampling.get("logit_bias") or ())
        logits += [added.get(token, 0) for token in ids.tolist()]
        return float(max([0, *added.values()]))

    def mask(self, ids: Ints, logits: Floats) -> None:
        sampling, output = self.sampling, self.output
        words = sampling.get("bad_words") or ()
        banned = [word[-1] for word in words if len(word) == 1 or output[1 - len(word) :] == word[:-1]]
        if len(output) < (sampling.get("min_tokens") or 0):
            banned += sampling.get("stop_token_ids") or ()
        logits[np.isin(ids, banned)] = -np.inf
        if allowed := sampling.get("allowed_token_ids"):
            logits[~np.isin(ids, allowed)] = -np.inf


class SamplingRequests:
    def __init__(self) -> None:
        self._live: dict[str, _Request] = {}
        self._settings = RequestRows(np.array(_Request(NewRequest("", [], 0)).row, np.float64))
        self._counts = np.zeros((0, 0), np.uint32)  # [request index, token]. Only the rows in use are resident.

    def update(self, step: Step, follows: bool) -> None:
        """`follows` says that the step before this one was the last that it saw."""
        for req in step.finished:
            self._live.pop(req, None)
        self._settings.forget(step.finished)
        self._live.update((new.req, _Request(new)) for new in step.admitted)
        for req in (new.req for new in step.admitted) if follows else self._live:
            request, place = self._live[req], self._settings.place(req)
            # After a gap, it may have been given tokens that went unseen.
            request.recomputable &= follows or not (request.penalized or request.masked)
            self._settings.rows[place] = request.row

    def settings(self, reqs: list[str], owners: Ints) -> SamplerSettings:
        """`owners` has, for each sampled token, its request's place in `reqs`."""
        places = self._settings.places(reqs)[owners]
        columns = self._settings.rows.take(places, 0).T.copy()
        return SamplerSettings(*columns[: len(_NEUTRAL)], *columns[len(_NEUTRAL) :] > 0)

    def process(
        self,
        reqs: list[str],
        req_indices: Ints,
        owners: Ints,
        own: SamplerSettings,
        ids: Ints,
        logits: Floats,
        vocab_size: int,
    ) -> Floats:
        """Applies biases, penalties and masks in place, to [sampled tokens, candidates] with the sampled one last.

        Returns the most that they can add to a token that is no candidate. Call it once for each step.
        """
        raised = np.zeros(len(owners))
        if not (special := [(row, self._live[reqs[owners[row]]]) for row in (~own.plain).nonzero()[0].tolist()]):
            return raised
        for row, request in special:
            if request.uncounted is not None:
                self._count(request, int(req_indices[owners[row]]), vocab_size)
            if request.masked:
                raised[row] = request.bias(ids[row], logits[row])
                request.mask(ids[row], logits[row])
                request.output.append(int(ids[row, -1]))
        waiting = np.array([row for row, request in special if request.penalized], np.int64)
        while len(waiting):  # an accepted draft counts for the tokens after it
            first = np.diff(owners[waiting], prepend=-1) != 0
            rows, waiting = waiting[first], waiting[~first]
            at, tokens = req_indices[owners[rows]], ids[rows].clip(0, vocab_size - 1)
            logits[rows] = _penalized(logits[rows], self._counts[at[:, None], tokens], own, rows)
            self._counts[at, tokens[:, -1]] += _IN_OUTPUT
        rewards = (own.repetition_penalty < 1) | (own.frequency_penalty < 0) | (own.presence_penalty < 0)
        return np.where(rewards, np.inf, raised)

    def _count(self, request: _Request, req_index: int, vocab_size: int) -> None:
        if req_index >= len(self._counts) or vocab_size != self._counts.shape[1]:
            old, self._counts = self._counts, np.zeros((2 * req_index + 1, vocab_size), np.uint32)
            for row in np.flatnonzero(old.any(1)) if old.shape[1] == vocab_size else ():
                self._counts[row] = old[row]
        tokens, request.uncounted = np.array(request.uncounted, np.int64), None
        prompt, output = (part[(part >= 0) & (part < vocab_size)] for part in np.split(tokens, [request.prompt_len]))
        counts = self._counts[req_index]
        counts[:] = 0
        counts[prompt] = _IN_PROMPT
        np.add.at(counts, output, _IN_OUTPUT)


def _penalized(logits: Floats, counts: Ints, settings: SamplerSettings, rows: Ints) -> Floats:
    scale = np.where(counts > 0, settings.repetition_penalty[rows, None], 1)
    times = counts // _IN_OUTPUT
    fines = settings.frequency_penalty[rows, None] * times + settings.presence_penalty[rows, None] * (times > 0)
    return np.asarray(np.where(logits > 0, logits / scale, logits * scale) - fines)
