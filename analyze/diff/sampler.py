"""Compares what the samplers saw and sampled: logprobs, ties, and where the outputs first differ."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.timelines import Decode
from tapreport.tap.format import roles
from tapreport.tap.format.records import NewRequest
from tapreport.tap.format.types import Flags, Floats, Ints
from tapreport.tap.noise.floor import STORAGE_ERROR

from .comparison import RunComparison
from .patterns.arithmetic import temperature
from .recording import Recording, Rows
from .wording import located

_NEUTRAL = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "min_tokens": 0, "masks": []}
_SLACK = 8  # times the logits' relative error, times the largest of them
_USUAL_PEAK = 30.0
_FEWEST_FOR_A_TEMPERATURE = 6
_MOST_DIFFERENCES = 20
_NO_FURTHER = "Nothing after it is compared."


class SamplerDiff:
    """A tap keeps the gap between the two best logits, which is also that between their logprobs."""

    def __init__(self, comparison: RunComparison, decode: Decode | None) -> None:
        self._comparison, self._decode, pairs = comparison, decode, comparison.pairs
        self._good, self._bad = good, bad = pairs.good.rows[pairs.good_rows], pairs.rows.copy()
        self._both = (good["sampled"] >= 0) & (bad["sampled"] >= 0) & (bad["view"] == 0)
        (good_scale, good_greedy, forced) = _settings(pairs.good, good)
        (self._scale, self._greedy, also_forced) = _settings(pairs.bad, bad)
        for rows, told in ((good, forced), (bad, also_forced)):
            rows["sampled"][told] = rows["argmax"][told]  # what it would have sampled
        self._forced = forced | also_forced  # one side was told its tokens, so they cannot differ
        self._expects_argmax = (good_greedy | forced) & (
            self._greedy | also_forced
        )  # the sampled token must be the argmax
        same = (good["argmax"] == bad["argmax"]) & (good["runner_up"] == bad["runner_up"])
        # With another best token, the two gaps together are the least that the logits must have moved.
        sign = np.where(same, 1, np.where(good["argmax"] != bad["argmax"], -1, np.nan))
        with np.errstate(invalid="ignore"):
            self._gaps = good["gap"] * good_scale * sign, bad["gap"] * self._scale
            self._moved = np.abs(self._gaps[1] - self._gaps[0])
        self._measured = self._both & np.isfinite(self._moved) & (bad["argmax"] >= 0)
        self._allowed, self._downstream = _allowance(comparison), comparison.downstream

    def findings(self) -> list[Finding]:
        differing = np.flatnonzero(self._both & (self._good["sampled"] != self._bad["sampled"]) & ~self._downstream)
        differing = self._by_position(differing[self._expects_argmax[differing] | ~self._forced[differing]])
        below_best = (self._bad["logit_gap_to_best"] > 0) & self._greedy
        wrong = differing[below_best[differing]]
        ties = differing[
            self._expects_argmax[differing]
            & ~below_best[differing]
            & (self._moved[differing] <= self._allowed[differing])
        ]
        rest = differing[~np.isin(differing, [*wrong, *ties]) & ~self._forced[differing]]
        found = [*map(self._missed_argmax, wrong[:1]), *self._logprobs()]
        found += [self._tie(pair, len(ties)) for pair in ties[: 1 if self._forced.any() else _MOST_DIFFERENCES]]
        return found + [self._different_token(pair) for pair in rest[:_MOST_DIFFERENCES]]

    def coverage(self) -> Coverage:
        moved = self._moved[self._measured]
        detail = f"{count(len(moved), 'sampled token')}: the gap between the two best logprobs differs by "
        detail += f"a median {np.median(moved):.2g} and at most {moved.max():.2g}" if len(moved) else ""
        return Coverage.of("logprobs", len(moved), detail, "no row has logits in both, free of masks and penalties")

    def with_first_difference(self, finding: Finding) -> Finding:
        """Adds where the outputs of a divergence's request first differ."""
        pairs, bad = self._comparison.pairs, self._bad
        own = (bad["req"] == pairs.bad.reqs.index(str(finding.req))) & (bad["pos"] >= finding.pos)
        differing = np.flatnonzero(own & self._both & self._expects_argmax & (self._good["sampled"] != bad["sampled"]))
        if not len(differing):
            return finding
        pos = int(bad["pos"][differing[0]]) + 1
        message = f"{finding.message} Their outputs first differ at position {pos}: {self._tokens(differing[0])}."
        return replace(finding, message=message, evidence=finding.evidence | {"tokens_part_at": pos})

    def _logprobs(self) -> list[Finding]:
        """The raw logits agree here, so a difference comes from what the sampler did to them."""
        judged = self._measured & ~self._downstream
        for scale in np.unique(self._scale[judged]):
            rows = np.flatnonzero(judged & (self._scale == scale) & (self._gaps[0] > self._allowed / 2))
            if len(rows) >= _FEWEST_FOR_A_TEMPERATURE:
                ratios = self._gaps[1][rows] / self._gaps[0][rows]
                low, factor, high = np.quantile(ratios, [0.1, 0.5, 0.9]).tolist()
                if factor > 0 and abs(factor - 1) > max(0.05, 2 * (high - low)):
                    pattern = temperature(factor)
                    return [self._mismatch(rows, pattern.sentence, {"name": pattern.name, **pattern.facts})]
        rows = np.flatnonzero(judged & (self._moved > self._allowed))
        return [self._mismatch(rows, "", None)] if len(rows) else []

    def _mismatch(self, rows: Ints, how: str, pattern: dict[str, Any] | None) -> Finding:
        first = int(self._by_position(rows)[0])
        message = (
            f"The model's outputs agree, but after the sampler's processing the gap between the two best logprobs "
            f"moves by {self._moved[first]:.3g}. It shows in {count(len(rows), 'row')}. {how}"
        )
        evidence = {"moved": float(self._moved[first]), "rows": len(rows), "pattern": pattern}
        return self._finding("logprob_mismatch", "fault", "the logprobs differ", message.strip(), first, evidence)

    def _missed_argmax(self, pair: int) -> Finding:
        below_best = float(self._bad["logit_gap_to_best"][pair])
        message = (
            f"The logits agree, but {self._tokens(pair)}. "
            f"That token's logit is at least {below_best:.3g} below the best."
        )
        return self._finding("token_mismatch", "fault", "a greedy request did not get its argmax", message, pair, {})

    def _tie(self, pair: int, ties: int) -> Finding:
        gaps = [abs(float(each[pair])) for each in self._gaps]
        message = (
            f"Within rounding, {self._tokens(pair)}. The gaps to the runner-up are {gaps[1]:.2g} and {gaps[0]:.2g}. "
        )
        message += (
            f"There {'is' if ties == 1 else 'are'} {count(ties, 'such tie')}." if self._forced[pair] else _NO_FURTHER
        )
        return self._finding("token_tie", "note", "a near tie falls the other way", message, pair, {"gaps": gaps})

    def _different_token(self, pair: int) -> Finding:
        why = (
            "Masks, penalties or the sampler can explain it"
            if self._expects_argmax[pair]
            else "Not both requests are greedy"
        )
        message = f"{why}: {self._tokens(pair)}. {_NO_FURTHER}"
        return self._finding("tokens_part", "note", "the outputs differ", message, pair, {})

    def _finding(self, kind: str, severity: Any, title: str, message: str, pair: int, facts: dict[str, Any]) -> Finding:
        return Finding(kind, severity, title, message, evidence=facts, **located(self._comparison, pair))

    def _tokens(self, pair: int) -> str:
        pairs, ids = self._comparison.pairs, (int(rows["sampled"][pair]) for rows in (self._bad, self._good))
        bad, good = (json.dumps(self._decode([i]), ensure_ascii=False) if self._decode else i for i in ids)
        return f"{pairs.bad.label} has {bad} where {pairs.good.label} has {good}"

    def _by_position(self, rows: Ints) -> Ints:
        return rows[np.argsort(self._bad["pos"][rows], kind="stable")]


def _settings(recording: Recording, rows: Rows) -> tuple[Floats, Flags, Flags]:
    """For each row: the temperature that divided its gap, whether it is greedy, and whether it is teacher-forced."""
    table = np.array([_read(recording.requests.get(req)) for req in recording.reqs], float).reshape(-1, 3)[rows["req"]]
    return table[:, 0], table[:, 1] > 0, table[:, 2] > 0


def _read(request: NewRequest | None) -> tuple[float, bool, bool]:
    if request is None:
        return np.nan, False, False
    sampling = request.sampling
    heat = sampling.get("temperature")
    plain = all(sampling.get(name) in (None, neutral) for name, neutral in _NEUTRAL.items())
    # At temperature 0, a request that is not `greedy` has a custom sampler.
    if not plain or not isinstance(heat, int | float | None) or (heat == 0 and not request.greedy):
        return np.nan, request.greedy, False
    return heat or 1.0, request.greedy, bool(sampling.get("teacher_forced"))


def _allowance(comparison: RunComparison) -> Floats:
    """How far rounding can move the gap between two logits of each row."""
    pairs, floor = comparison.pairs, comparison.detector.floor
    if not pairs.checkpoints:
        return np.full(len(pairs.rows), np.inf)
    error = np.fmax(np.fmax.reduce(floor.error[:, -2:], 1), comparison.precision.rounding)
    peaks = comparison.distances.peak[:, -1] * (pairs.checkpoints[-1].role == roles.LOGITS)
    return np.asarray(_SLACK * (error + STORAGE_ERROR) * np.where(peaks > 0, peaks, _USUAL_PEAK), np.float64)
