"""Holds each sampled token, and the logprob that is returned for it, to its request's settings."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import CHECKED, SURELY_ALLOWED, UNCHECKED, Header, Samples, Step
from tapreport.tap.format.scores import TIE
from tapreport.tap.format.types import Floats, Ints
from tapreport.tap.noise.limits import FLOAT32_SUM_ERROR, LOGPROB_ERROR

from .requests import SamplerSettings, SamplingRequests
from .truncation import Truncation

_FOR_TIES = 2


@dataclass(frozen=True)
class SampledLogits:
    """What the device saw of each sampled token's row. Ids are -1, and figures NaN, where it saw nothing."""

    raw_ids: Ints  # [tokens, candidates], the best first
    raw: Floats
    processed_ids: Ints  # the same after the engine's masks, penalties and temperature
    processed: Floats
    scores: NDArray[Any]
    returned: Floats
    has_returned: bool
    vocab_size: int


class SamplingChecker:
    def __init__(self, header: Header) -> None:
        self._mode = header.engine.get("logprobs_mode")
        self._requests = SamplingRequests()

    def on_step(self, step: Step, req_indices: Ints, seen: SampledLogits | None, follows: bool) -> Samples | None:
        """The step's samples, with their logprobs and events. Call it with each step."""
        self._requests.update(step, follows and (seen is not None or step.samples is None))
        if (samples := step.samples) is None or not len(samples.row):
            return samples
        owners = step.token_to_req[samples.row]
        own = self._requests.settings(step.reqs, owners)
        samples = replace(samples, greedy=own.greedy)
        if seen is None:
            return samples
        seen = self._with_candidates(seen, own)
        ids = np.concatenate([seen.raw_ids, samples.sampled[:, None]], 1)
        logits = np.concatenate([seen.raw, seen.scores["logit"][:, None]], 1)
        with np.errstate(all="ignore"):
            raised = self._requests.process(step.reqs, req_indices, owners, own, ids, logits, seen.vocab_size)
            return _Judge(step, samples, own, seen, logits, raised, self._mode).judged()

    def _with_candidates(self, seen: SampledLogits, own: SamplerSettings) -> SampledLogits:
        """The device's sums alone settle a temperature and a top-p, so most steps need only the first few."""
        needs_all = ~own.plain | own.seeded | (own.top_k > 0) | (own.min_p > 0)
        if self._mode == "processed_logprobs":
            needs_all |= own.wants_logprobs
        width = None if needs_all.any() else seen.processed.shape[1] + _FOR_TIES
        return replace(seen, raw_ids=seen.raw_ids[:, :width], raw=seen.raw[:, :width].astype(np.float64))


class _Judge:
    """One step's. `logits` are the recomputed ones of the raw candidates, and then of the sampled token."""

    def __init__(
        self,
        step: Step,
        samples: Samples,
        own: SamplerSettings,
        seen: SampledLogits,
        logits: Floats,
        raised: Floats,
        mode: object,
    ) -> None:
        self._step, self._samples, self._own, self._seen, self._logits, self._mode = (
            step,
            samples,
            own,
            seen,
            logits,
            mode,
        )
        self._heat = np.where(own.temperature > 0, own.temperature, 1)
        self._scored = (
            np.isfinite(seen.scores["raw_sum"]) & ~np.isnan(seen.scores["logit"]) & np.isfinite(seen.raw[:, 0])
        )
        self._recomputed = own.recomputable & self._scored
        self._rest = np.where(np.isinf(raised), np.inf, seen.raw[:, -1] + raised)
        self._set = self._truncation(raised)

    def judged(self) -> Samples:
        scores, own, kept = self._seen.scores, self._own, self._set
        checked = self._recomputed | (own.standard & self._scored & np.isfinite(self._seen.processed[:, 0]))
        events = [
            self._event("sampler", i, self._violation(reason, i))
            for reason, wrong in kept.violations().items()
            for i in (wrong & checked).nonzero()[0].tolist()
        ]
        events += self._misprocessed()
        below = (scores["logit"] - scores["best"]).astype(np.float64)
        logprob = below - np.log(scores["raw_sum"])
        samples = replace(
            self._samples,
            logprob=logprob.astype(np.float32),
            allowed=np.where(
                self._recomputed & kept.surely_allowed(), SURELY_ALLOWED, np.where(checked, CHECKED, UNCHECKED)
            ),
        )
        if (self._heat != 1).any():
            samples = replace(samples, tempered=(below / self._heat - np.log(scores["sum"])).astype(np.float32))
        if own.wants_logprobs.any():
            returned = np.where(own.wants_logprobs, self._seen.returned, np.nan)
            low, high = self._expected(logprob)
            known = own.wants_logprobs & self._seen.has_returned & self._scored & np.isfinite(low) & np.isfinite(high)
            slack = LOGPROB_ERROR + FLOAT32_SUM_ERROR * np.abs(scores["best"]) / self._heat
            for i in np.flatnonzero(known & ~((returned >= low - slack) & (returned <= high + slack))).tolist():
                detail = {"returned": float(returned[i]), "expected": [float(low[i]), float(high[i])]}
                detail |= {"raw": float(logprob[i]), "mode": self._mode, "temperature": float(own.temperature[i])}
                events.append(self._event("logprob_mismatch", i, detail))
            samples = replace(samples, returned=returned.astype(np.float32), returned_checked=known)
        return replace(samples, events=events or None)

    def _truncation(self, raised: Floats) -> Truncation:
        seen, scores, own, heat, ours = self._seen, self._seen.scores, self._own, self._heat, self._recomputed
        plain = ours & own.plain
        logits, sampled, rest = self._logits[:, :-1].copy(), self._logits[:, -1].copy(), self._rest.copy()
        if not plain.all():
            logits[~plain] = -np.sort(-logits[~plain])
        if (theirs := ~ours).any():
            engines = seen.processed[theirs] * heat[theirs, None]
            logits[theirs], rest[theirs] = -np.inf, engines[:, -1]
            logits[theirs, : engines.shape[1]] = engines
            among = seen.processed_ids[theirs] == self._samples.sampled[theirs, None]
            sampled[theirs] = np.where(among, engines, engines[:, -1:]).max(1)
        origin = np.fmax(logits[:, 0], sampled)
        to_origin = np.exp((scores["best"] - origin) / heat)
        unseen = scores["sum"] - np.exp((seen.raw - scores["best"][:, None]) / heat[:, None]).sum(1)
        error = FLOAT32_SUM_ERROR * scores["sum"]
        most = np.fmin(
            seen.vocab_size * np.exp((rest - origin) / heat),
            np.where(ours & (raised == 0), (unseen + error) * to_origin, np.inf),
        )
        greedy = own.temperature == 0
        return Truncation(
            logits,
            sampled,
            origin,
            rest,
            rest_weight=(np.where(plain, (unseen - error).clip(min=0) * to_origin, 0), most),
            count_above=np.where(plain, scores["count_above"], 0),
            weight_above=np.where(plain, scores["sum_above"] * to_origin, 0),
            temperature=heat,
            top_k=np.where((own.top_k > 0) & ~greedy, own.top_k, np.inf),
            top_p=np.where(ours & ~greedy, own.top_p, 1),  # with drafts, the engine's logits have been cut by it
            min_p=np.where(greedy, 0, own.min_p),
        )

    def _violation(self, reason: str, i: int) -> dict[str, Any]:
        kept = self._set
        figures = {
            "top_k": (kept.rank, kept.top_k),
            "top_p": (kept.mass_above, kept.top_p),
            "min_p": (kept.weight(kept.sampled), kept.min_p),
        }
        found, setting = (float(each[i]) for each in figures[reason]) if reason in figures else (None, None)
        return {"reason": reason, "found": found, "setting": setting}

    def _misprocessed(self) -> list[Event]:
        """The engine's best processed logits against ours, and a greedy request's token against our best."""
        seen, ours, best = self._seen, self._logits[:, :-1], self._set.logits[:, 0]
        engines = seen.processed * self._heat[:, None]
        # Most of them are in the same place in both lists.
        width = min(engines.shape[1], ours.shape[1])
        places, among = np.zeros(engines.shape, np.int64), np.zeros(engines.shape, bool)
        places[:, :width], among[:, :width] = np.arange(width), seen.processed_ids[:, :width] == seen.raw_ids[:, :width]
        if len((moved := (~among).nonzero())[0]):
            same = seen.processed_ids[moved][:, None] == seen.raw_ids[moved[0]]
            places[moved], among[moved] = same.argmax(1), same.any(1)
        expected = ours[np.arange(len(ours))[:, None], places]
        slack = TIE + FLOAT32_SUM_ERROR * np.abs(engines)
        wrong = np.where(among, np.abs(engines - expected), engines - self._rest[:, None]) > slack
        wrong &= np.isfinite(engines)  # min-p, and with drafts top-k and top-p, have masked the rest
        lost_best = (engines[:, 0] < best - TIE) & ~(engines[:, 0] > best - slack[:, 0]) & ~wrong[:, 0]
        missed = (self._own.temperature == 0) & (self._logits[:, -1] < best - TIE)
        events = []
        for i in np.flatnonzero(self._recomputed & (wrong.any(1) | lost_best | missed)).tolist():
            argmax, at = int(seen.raw_ids[i, ours[i].argmax()]), int(wrong[i].argmax())
            detail: dict[str, Any] = {"reason": "argmax", "argmax": argmax}
            if missed[i]:
                detail["behind"] = min(float(best[i] - self._logits[i, -1]), float(np.finfo(np.float32).max))
            elif lost_best[i]:
                detail |= {"reason": "moved_argmax", "found": int(seen.processed_ids[i, 0])}
            else:
                known = expected[i, at] if among[i, at] else self._rest[i]
                detail |= {"reason": "processing", "token": int(seen.processed_ids[i, at])}
                detail |= {"found": float(seen.processed[i, at]), "expected": float(known / self._heat[i])}
            events.append(self._event("sampler", i, detail))
        return events

    def _expected(self, logprob: Floats) -> tuple[Floats, Floats]:
        """The least and the most that the worker may return. NaN where that is not known."""
        kept, unknown = self._set, np.full(len(logprob), np.nan)
        raw = {"raw_logprobs": logprob, "raw_logits": self._seen.scores["logit"]}.get(str(self._mode))
        if raw is not None:
            return raw, raw
        sampled = np.where(self._recomputed, kept.sampled, np.nan)
        if self._mode == "processed_logits":
            return sampled / self._heat, sampled / self._heat
        if self._mode != "processed_logprobs":
            return unknown, unknown
        least, most = kept.kept_weight()
        own = (sampled - kept.origin) / self._heat
        return own - np.log(most), (own - np.log(least)).clip(max=0)

    def _event(self, kind: str, i: int, detail: dict[str, Any]) -> Event:
        step, token = self._step, self._samples.row[i]
        detail = {"sampled": int(self._samples.sampled[i]), **detail}
        return Event(kind, step.req_of(token), int(step.positions[token]), step.step, detail=detail)
