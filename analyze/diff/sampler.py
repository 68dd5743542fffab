"""Compares what the samplers saw and sampled: the two best logits, ties, and where the outputs first differ."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, why_unproved, wide_lead
from tapreport.analyze.result.timelines import Decode
from tapreport.tap.format import roles
from tapreport.tap.format.types import Flags, Floats, Ints
from tapreport.tap.noise import limits
from tapreport.tap.noise.floor import STORAGE_ERROR
from tapreport.tap.noise.gaps import gap_scale, signed_gaps

from .comparison import RunComparison
from .patterns.arithmetic import temperature
from .recording import Recording, Rows
from .wording import divergence_finding, located, settling_advice

_MOST_DIFFERENCES = 20
_NO_FURTHER = "Nothing after it is compared."


class SamplerDiff:
    """A tap keeps the gap between the two best logits, which is also that between their logprobs."""

    def __init__(self, comparison: RunComparison, kind: str, decode: Decode | None) -> None:
        self._comparison, self._kind, self._decode, pairs = comparison, kind, decode, comparison.pairs
        self._good, self._bad = good, bad = pairs.good.rows[pairs.good_rows], pairs.rows.copy()
        self._both = (good["sampled"] >= 0) & (bad["sampled"] >= 0) & (bad["view"] == 0)
        good_scale, good_greedy, forced = _settings(pairs.good, good)
        self._scale, self._greedy, also_forced = _settings(pairs.bad, bad)
        for rows, told in ((good, forced), (bad, also_forced)):
            rows["sampled"][told] = rows["argmax"][told]  # what it would have sampled
        self._forced = forced | also_forced  # one side was told its tokens, so they cannot differ
        self._expects_argmax = (good_greedy | forced) & (self._greedy | also_forced)
        with np.errstate(invalid="ignore"):
            self._gaps = signed_gaps(good, bad) * good_scale, bad["gap"] * self._scale
            self.moved = np.where(self._both, np.abs(self._gaps[1] - self._gaps[0]), np.nan)
        self._measured, self._downstream = np.isfinite(self.moved), comparison.downstream
        self._explained, self._near_tie = _explained_by_logits(comparison), comparison.detector.floor.gap

    def findings(self) -> list[Finding]:
        good, bad, judged = self._good, self._bad, self._both & ~self._downstream
        parts = judged & (good["sampled"] != bad["sampled"]) & (self._expects_argmax | ~self._forced)
        wrong = parts & (bad["logit_gap_to_best"] > 0) & self._greedy
        flips = (parts | (judged & (good["argmax"] != bad["argmax"]))) & ~wrong
        wide = flips & (self.moved > self._near_tie) & (self.moved <= self._explained)
        ties = self._by_position(parts & ~wrong & self._expects_argmax & (self.moved <= self._near_tie))
        rest = parts & ~wrong & ~self._forced & ~(self._expects_argmax & self._measured) & ~wide
        found = [*map(self._missed_argmax, self._by_position(wrong)[:1]), *self._processed_gaps()]
        found += map(self._wide_lead, self._by_position(wide)[:_MOST_DIFFERENCES])
        found += [self._tie(pair, len(ties)) for pair in ties[: 1 if self._forced.any() else _MOST_DIFFERENCES]]
        return found + [self._different_token(pair) for pair in self._by_position(rest)[:_MOST_DIFFERENCES]]

    def with_first_difference(self, finding: Finding) -> Finding:
        """Adds where the outputs of a divergence's request first differ, if both runs sampled them."""
        pairs, bad = self._comparison.pairs, self._bad
        own = (bad["req"] == pairs.bad.reqs.index(str(finding.req))) & (bad["pos"] >= finding.pos)
        differing = np.flatnonzero(own & self._both & self._expects_argmax & (self._good["sampled"] != bad["sampled"]))
        if not len(differing):
            return finding
        pos, what = int(bad["pos"][differing[0]]) + 1, "best tokens" if self._forced[differing[0]] else "outputs"
        message = f"{finding.message} Their {what} first differ at position {pos}: {self._tokens(differing[0])}."
        return replace(finding, message=message, evidence=finding.evidence | {"tokens_part_at": pos})

    def _processed_gaps(self) -> list[Finding]:
        """The raw logits agree here, so a difference comes from what the sampler did to them."""
        judged = self._measured & ~self._downstream
        for scale in np.unique(self._scale[judged]):
            rows = judged & (self._scale == scale) & (self._gaps[0] > self._explained / 2)
            if rows.sum() >= limits.FEWEST_FOR_A_TEMPERATURE:
                low, factor, high = np.quantile(self._gaps[1][rows] / self._gaps[0][rows], [0.1, 0.5, 0.9]).tolist()
                if factor > 0 and abs(factor - 1) > max(limits.LEAST_TEMPERATURE_ERROR, 2 * (high - low)):
                    pattern = temperature(factor)
                    return [self._mismatch(rows, pattern.sentence, {"name": pattern.name, **pattern.facts})]
        rows = judged & (self.moved > self._explained)
        return [self._mismatch(rows, "", None)] if rows.any() else []

    def _mismatch(self, rows: Flags, how: str, pattern: dict[str, Any] | None) -> Finding:
        first, total = int(self._by_position(rows)[0]), int(rows.sum())
        message = (
            f"The checkpoints that were compared agree, but after the sampler's processing the gap between the two "
            f"best logprobs moves by {self.moved[first]:.3g}. It shows in {count(total, 'row')}. {how}"
        )
        evidence = {"moved": float(self.moved[first]), "rows": total, "pattern": pattern}
        return self._finding("logprob_mismatch", "fault", "the logprobs differ", message.strip(), first, evidence)

    def _missed_argmax(self, pair: int) -> Finding:
        below_best = float(self._bad["logit_gap_to_best"][pair])
        message = (
            f"Here {self._tokens(pair)}. That token's logit is at least {below_best:.3g} below its own run's best."
        )
        return self._finding("token_mismatch", "fault", "a greedy request did not get its argmax", message, pair, {})

    def _wide_lead(self, pair: int) -> Finding:
        comparison, moved, bound = self._comparison, float(self.moved[pair]), float(self._near_tie[pair])
        divergence = comparison.detector.wide_lead(pair, moved)
        if divergence.certain:
            finding = divergence_finding(comparison, divergence, self._kind)
            return self.with_first_difference(replace(finding, message=f"{finding.message} {wide_lead(moved, bound)}"))
        checkpoint = comparison.pairs.checkpoints[divergence.checkpoint_index]
        why = why_unproved(comparison.precision.moe, comparison.precision.quantized)
        message = f"{wide_lead(moved, bound)} The rows' difference first stands out at {checkpoint.name}. {why}"
        return Finding(
            "unexplained",
            "note",
            "the best tokens differ, and it is no near tie",
            message,
            evidence={"moved": moved, "bound": bound},
            next=settling_advice(comparison),
            missing_evidence=True,
            **located(comparison, pair, checkpoint),
        )

    def _tie(self, pair: int, ties: int) -> Finding:
        gaps, bound = [abs(float(each[pair])) for each in self._gaps], float(self._near_tie[pair])
        message = (
            f"Here {self._tokens(pair)}. They led by {gaps[1]:.2g} and {gaps[0]:.2g}, and rounding can move a lead by "
            f"{bound:.2g}. "
        )
        message += (
            f"There {'is' if ties == 1 else 'are'} {count(ties, 'such tie')}." if self._forced[pair] else _NO_FURTHER
        )
        facts = {"gaps": gaps, "bound": bound}
        return self._finding("token_tie", "note", "a near tie falls the other way", message, pair, facts)

    def _different_token(self, pair: int) -> Finding:
        why = "Masks or penalties leave it unjudged" if self._expects_argmax[pair] else "Not both requests are greedy"
        message = f"{why}: {self._tokens(pair)}. {_NO_FURTHER}"
        return self._finding("tokens_part", "note", "the outputs differ", message, pair, {})

    def _finding(self, kind: str, severity: Any, title: str, message: str, pair: int, facts: dict[str, Any]) -> Finding:
        return Finding(kind, severity, title, message, evidence=facts, **located(self._comparison, pair))

    def _tokens(self, pair: int) -> str:
        pairs, ids = self._comparison.pairs, (int(rows["sampled"][pair]) for rows in (self._bad, self._good))
        bad, good = (json.dumps(self._decode([i]), ensure_ascii=False) if self._decode else i for i in ids)
        return f"{pairs.bad.label} has {bad} where {pairs.good.label} has {good}"

    def _by_position(self, flags: Flags) -> Ints:
        rows = np.flatnonzero(flags)
        return rows[np.argsort(self._bad["pos"][rows], kind="stable")]


def _settings(recording: Recording, rows: Rows) -> tuple[Floats, Flags, Flags]:
    """For each row: the temperature that divided its gap, whether it is greedy, and whether it is teacher-forced."""
    requests = map(recording.requests.get, recording.reqs)
    facts = [
        (gap_scale(each), bool(each and each.greedy), bool(each and each.sampling.get("teacher_forced")))
        for each in requests
    ]
    table = np.array(facts, float).reshape(-1, 3)[rows["req"]]
    return table[:, 0], table[:, 1] > 0, table[:, 2] > 0


def _explained_by_logits(comparison: RunComparison) -> Floats:
    """How far each row's own difference in its logits can move the gap between two of them."""
    pairs, floor = comparison.pairs, comparison.detector.floor
    if not pairs.checkpoints:
        return np.full(len(pairs.rows), np.inf)
    error = np.fmax(np.fmax.reduce(floor.error[:, -2:], 1), comparison.precision.rounding) + STORAGE_ERROR
    peaks = comparison.distances.peak[:, -1] * (pairs.checkpoints[-1].role == roles.LOGITS)
    return np.asarray(np.fmax(limits.GAP_PER_ERROR * error * np.where(peaks > 0, peaks, limits.USUAL_LOGIT), floor.gap))
